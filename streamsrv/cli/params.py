"""The click parameter types and classes that several subcommands share."""

import re
from pathlib import Path

import click

from streamsrv.common.values import parse_duration

FILE = click.Path(dir_okay=False, readable=False, path_type=Path)
FOLDER = click.Path(file_okay=False, readable=False, path_type=Path)
_OWN_FLAGS = "-h", "--help", "--version"
_GLOBAL_SWITCHES = (
    "--insecure-skip-tls-verify",
    "--disable-compression",
    "--match-server-version",
    "--warnings-as-errors",
)


class KubectlGroup(click.Group):
    """A command with subcommands, which share the flags that choose a cluster."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Accept global flags before the subcommand, as kubectl does, by moving them after it."""
        flags, rest = list[str](), list(args)
        while rest and rest[0].startswith("-") and rest[0] not in (*_OWN_FLAGS, "--"):
            name, equals, value = rest.pop(0).partition("=")
            # Before the subcommand it can only be kubectl's --user, and not that of exec.
            flags.append(("--kube-user" if name == "--user" else name) + equals + value)
            has_value = equals or name in _GLOBAL_SWITCHES or re.match("-[^-].", name)
            if rest and not has_value:
                flags.append(rest.pop(0))
        return super().parse_args(ctx, [*rest[:1], *flags, *rest[1:]])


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
