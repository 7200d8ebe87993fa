"""`streamsrv reload`."""

import click

from .status import relay_option


@click.command("reload")
@relay_option
def command(relay: str) -> None:
    """Have this node's server run the installed code, and fail if that cannot start."""
    from streamsrv.install.proof import reload_server

    reload_server(relay)
