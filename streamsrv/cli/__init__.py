"""The `streamsrv` command."""

from importlib import import_module
from typing import Any

import click

from .. import __version__
from ..errors import StreamError

# A command's module is imported only when it is used, so the client loads none of the server.
_COMMANDS = {
    "serve": "serve",
    "certs": "certs",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = import_module(f".{_COMMANDS[cmd_name]}", __name__).command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except StreamError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="streamsrv")
def main() -> None:
    """The streaming server of a Kubernetes node, and a client for any such server."""
