"""`streamsrv install`."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import click

from streamsrv.common.errors import ConfigError, StreamError, describe
from streamsrv.install import host, transaction
from streamsrv.install.installing import install, label_node
from streamsrv.install.manual import OWN_FLAGS
from streamsrv.install.paths import STATE
from streamsrv.install.plan import InstallPlan, make_plan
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
    try:
        host.check_host()
    except StreamError as error:
        raise StreamError(f"{error}. Nothing has been changed") from None
    with nullcontext() if dry_run else transaction.only_installer():
        try:
            plan = make_plan(flags if has_flags else None, bypass, _parse_serve_flags)
        except (StreamError, OSError) as error:
            raise StreamError(f"{describe(error)}. Nothing has been changed") from None
        _print_plan(plan, dry_run)
        if not dry_run:
            install(plan, click.echo, timeout=timeout, force=force)
            label_node(plan, {name: value for name, _, value in (x.partition("=") for x in labels)})


def _print_plan(plan: InstallPlan, dry_run: bool) -> None:
    click.echo(f"The kubelet runs as {plan.service.unit}, on {plan.record.runtime_endpoint}.")
    if plan.before == "by hand":
        click.echo("streamsrv was installed by hand here, and is taken over.")
    steps = list(plan.steps())
    click.echo(f"This {'would' if dry_run else 'will'}:" if steps else "Nothing needs to change.")
    for step in steps:
        click.echo(f"  {step}")
    if dry_run and plan.server_action == "restart":
        for job in host.running_jobs(plan.old_state_dir):
            click.echo(f"  first wait for the job {job}")


def _parse_serve_flags(flags: Sequence[str]) -> Settings:
    for word in flags:
        if (name := word.partition("=")[0]) in OWN_FLAGS:
            raise ConfigError(f"install sets {name} itself")
    values = serve.command.make_context("serve", [f"--state-dir={STATE}", *flags]).params
    for name, value in values.items():
        if isinstance(value, Path) and not value.is_absolute():
            raise ConfigError(f"--{name.replace('_', '-')} needs an absolute path")
    return serve.settings_of(values)
