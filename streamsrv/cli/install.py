"""`streamsrv install`."""

from collections.abc import Sequence
from pathlib import Path

import click

from streamsrv.common.errors import ConfigError
from streamsrv.install.paths import OWN_FLAGS, STATE
from streamsrv.server.settings import Settings
from . import serve
from .params import DURATION


class _NotingSeparator(click.Command):
    """Tells `install --`, which clears the server's flags, from `install`, which keeps them."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["has_separator"] = "--" in args
        return super().parse_args(ctx, args)


@click.command(
    "install",
    cls=_NotingSeparator,
    epilog="""\b
Examples:
  streamsrv install --dry-run
  streamsrv install -- --audit-log /var/log/streamsrv-audit.jsonl --builtins""",
)
@click.option("--dry-run", is_flag=True, help="Only say what would change.")
@click.option("--force", is_flag=True, help="Do not wait for running jobs before a restart.")
@click.option(
    "--bypass/--no-bypass",
    default=None,
    help="Whether the kubelet goes straight to its runtime, unaudited, while streamsrv cannot run. "
    "Without that the node is NotReady then. Default: as before, and at first --bypass.",
)
@click.option(
    "--timeout",
    type=DURATION,
    default="3m",
    show_default=True,
    help="Undo everything unless it is proved within this time.",
)
@click.option("--label", "labels", multiple=True, hidden=True)  # for the chart's agent
@click.argument("flags", nargs=-1, metavar="[-- SERVE FLAGS]")
@click.pass_context
def command(
    context: click.Context,
    dry_run: bool,
    force: bool,
    bypass: bool | None,
    timeout: float,
    labels: Sequence[str],
    flags: Sequence[str],
) -> None:
    """Put this node's kubelet under streamsrv, or upgrade it.

    Without --, the server keeps the flags that it has.
    """
    has_flags = bool(flags) or context.meta["has_separator"]
    if not timeout:
        raise ConfigError("--timeout must be more than 0")
    from streamsrv.install.installing import install

    install(
        flags if has_flags else None,
        _parse_serve_flags,
        click.echo,
        bypass=bypass,
        dry_run=dry_run,
        force=force,
        timeout=timeout,
        labels=dict(label.split("=", 1) for label in labels),
    )


def _parse_serve_flags(flags: Sequence[str]) -> Settings:
    for word in flags:
        if (name := word.partition("=")[0]) in OWN_FLAGS:
            raise ConfigError(f"install sets {name} itself")
    values = serve.command.make_context("serve", [f"--state-dir={STATE}", *flags]).params
    for name, value in values.items():
        if isinstance(value, Path) and not value.is_absolute():
            raise ConfigError(f"--{name.replace('_', '-')} needs an absolute path")
    return serve.settings_of(values)
