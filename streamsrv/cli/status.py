"""`streamsrv status`."""

import click

from streamsrv.install.paths import default_relay

relay_option = click.option(
    "--cri-listen",
    "relay",
    default=default_relay,
    metavar="unix:///PATH",
    help="The server's --cri-listen. Default: that of the installed server.",
)


@click.command("status")
@relay_option
@click.option("--metrics", is_flag=True, help="Print the metrics, which needs no worker or port.")
@click.pass_context
def command(context: click.Context, relay: str, metrics: bool) -> None:
    """Tell whether this node's kubelet is under streamsrv. Exits with 1 if anything is wrong."""
    from streamsrv.install.proof import server_metrics
    from streamsrv.install.status import report

    if metrics:
        click.echo(server_metrics(relay), nl=False)
        return
    facts, problems = report(relay)
    for line in *facts, *(f"Problem: {problem}" for problem in problems):
        click.echo(line)
    context.exit(1 if problems else 0)
