"""The `streamsrv` command."""

import gc
from importlib import import_module
from typing import Any

import click

from streamsrv import __version__
from streamsrv.common.errors import StreamError
from .params import KubectlGroup

_NAMES = (
    "serve",
    "install",
    "status",
    "reload",
    "uninstall",
    "webhook",
    "sessions",
    "exec",
    "attach",
    "cp",
    "logs",
    "port-forward",
    "ssh",
    "ssh-config",
    "pods",
    "job",
    "conform",
    "conform-client",
    "certs",
    "completion",
)


class _Subcommands(KubectlGroup):
    """Dispatches to the subcommands, and prints their errors as one line.

    A subcommand's module is imported only when it is used, so a client loads no server code.
    """

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_NAMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in (*_NAMES, "worker", "holder", "agent"):
            return None
        module = "worker" if cmd_name == "holder" else cmd_name.replace("-", "")
        # Imports make next to no garbage, so collecting among them only slows the start.
        gc.disable()
        try:
            command: click.Command = import_module(f".{module}", __name__).command
        finally:
            gc.freeze()
            gc.enable()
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


@click.group(cls=_Subcommands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="streamsrv")
def main() -> None:
    """The streaming server of a Kubernetes node, and a client for any such server."""
