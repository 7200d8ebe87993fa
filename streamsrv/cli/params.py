"""The click parameter types and classes that several subcommands share."""

from pathlib import Path

import click

from streamsrv.common.values import parse_duration

FILE = click.Path(dir_okay=False, readable=False, path_type=Path)
FOLDER = click.Path(file_okay=False, readable=False, path_type=Path)
_GLOBAL_FLAGS = {
    *("-n", "--namespace", "--kubeconfig", "--context", "--transport", "--protocol", "--state-dir"),
    *("-s", "--server", "--token", "--certificate-authority", "--request-timeout"),
}


class KubectlGroup(click.Group):
    """A command with subcommands, which share the flags that choose a cluster."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Accept global flags before the subcommand, as kubectl does, by moving them after it."""
        at = 0
        while at < len(args) and args[at].partition("=")[0] in _GLOBAL_FLAGS:
            at += 1 if "=" in args[at] else 2
        return super().parse_args(ctx, [*args[at : at + 1], *args[:at], *args[at + 1 :]])


class _Duration(click.ParamType[float]):
    """A Go-style duration such as `1h30m`, converted to seconds. A bare number means seconds."""

    name = "duration"

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        try:
            return parse_duration(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


DURATION = _Duration()  # in seconds
