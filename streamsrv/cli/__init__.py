"""The `streamsrv` command."""

from importlib import import_module
from typing import Any

import click

from .. import __version__
from ..errors import StreamError

# A command's module is imported only when it is used, so the client loads none of the server.
_COMMANDS = {
    "serve": "serve",
    "exec": "exec",
    "attach": "attach",
    "cp": "cp",
    "logs": "logs",
    "port-forward": "portforward",
    "conform": "conform",
    "certs": "certs",
    "completion": "completion",
}
_MAY_COME_FIRST = ("-n", "--namespace", "--kubeconfig", "--context", "--transport", "--protocol")


class _Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """As in kubectl, the flags that name a cluster may come before the command."""
        at = 0
        while at < len(args) and args[at].partition("=")[0] in _MAY_COME_FIRST:
            at += 1 if "=" in args[at] else 2
        return super().parse_args(ctx, [*args[at : at + 1], *args[:at], *args[at + 1 :]])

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
        except click.UsageError as error:
            where = (error.ctx or ctx).command_path
            message = " ".join(error.format_message().split()).rstrip(".")
            brief = click.ClickException(f"{message} (see {where} --help)")
            brief.exit_code = error.exit_code  # type: ignore[misc]
            raise brief from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="streamsrv")
def main() -> None:
    """The streaming server of a Kubernetes node, and a client for any such server."""
