"""`streamsrv uninstall`."""

import click

from .params import DURATION


@click.command("uninstall")
@click.option("--force", is_flag=True, help="Do not wait for running jobs.")
@click.option("--delete-state", is_flag=True, help="Delete the certificates and jobs' output too.")
@click.option(
    "--timeout",
    type=DURATION,
    default="3m",
    show_default=True,
    help="How long the node has to be Ready without streamsrv.",
)
def command(force: bool, delete_state: bool, timeout: float) -> None:
    """Give this node's kubelet its runtime back, and remove streamsrv."""
    from streamsrv.install import host, transaction
    from streamsrv.install.uninstalling import uninstall

    host.check_host()
    with transaction.only_installer():
        uninstall(click.echo, timeout=timeout, force=force, delete_state=delete_state)
