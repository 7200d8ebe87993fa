"""What `conform` and `conform-client` share: choosing checks, and reporting on them."""

import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import Any

import click
import trio

from streamsrv.common.errors import StreamError
from streamsrv.conform.baseline import load_baseline
from streamsrv.conform.check import Check, Subject
from streamsrv.conform.report import Report, progress
from streamsrv.conform.runner import Finding, OnFinding
from . import console
from .params import DURATION, FILE


class _CannotRun(click.ClickException):
    """An error that keeps the suite from running or from writing its report."""

    exit_code = 2  # 1 means that a check has failed


@dataclass(frozen=True)
class SuiteFlags:
    """The values of `suite_options`."""

    only: Sequence[str]
    baseline: Path | None
    as_json: bool
    junit: Path | None
    list_only: bool
    timeout: float

    def select(self, checks: Sequence[Check[Subject]]) -> list[Check[Subject]]:
        """The checks to run. With `--list`, this prints them and exits."""
        for pattern in self.only:
            if not any(check.matches(pattern) for check in checks):
                raise click.UsageError(f"no check matches {pattern!r}; see --list")
        chosen = [check for check in checks if any(map(check.matches, self.only or ["*"]))]
        if self.list_only:
            for check in chosen:
                ground = f"  Ground: {check.ground}" if check.ground else ""
                click.echo(f"{check.name:37} {check.level:8} {check.statement}{ground}")
            raise click.exceptions.Exit
        return chosen

    def run(self, total: int, work: Callable[[OnFinding], Awaitable[list[Finding]]]) -> None:
        """Run `work`, which has `total` checks, then report and exit."""
        if not self.timeout:
            raise click.UsageError("--timeout must be more than 0")
        title, done = f"streamsrv {click.get_current_context().info_name}", itertools.count(1)

        async def main() -> int:
            baseline = load_baseline(self.baseline) if self.baseline else None
            self._write_junit(b"")  # report a bad path before the run, not after it
            began = trio.current_time()
            findings = await work(
                lambda finding: click.echo(progress(finding, next(done), total, baseline), err=True)
            )
            report = Report(title, findings, trio.current_time() - began, baseline)
            self._write_junit(report.as_junit())
            click.echo(report.as_json() if self.as_json else report.as_text())
            return int(bool(report.failures))

        try:
            console.run(main)
        except StreamError as error:
            raise _CannotRun(str(error)) from None

    def _write_junit(self, data: bytes) -> None:
        try:
            if self.junit:
                self.junit.write_bytes(data)
        except OSError as error:
            raise StreamError(f"cannot write {self.junit}: {error.strerror}") from None


def suite_options(function: Callable[..., None]) -> Callable[..., None]:
    """Add the shared flags to a subcommand, which receives them as one `SuiteFlags`."""

    @click.option(
        "--only",
        metavar="PATTERN",
        multiple=True,
        help="Run a family such as stdin, a check, or those that match a glob. May be repeated.",
    )
    @click.option("--baseline", type=FILE, help="An earlier --json report. Its failures are known.")
    @click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
    @click.option("--junit", type=FILE, help="Also write the results to this file, as JUnit XML.")
    @click.option("--list", "list_only", is_flag=True, help="Print the checks, and run none.")
    @click.option(
        "--timeout",
        type=DURATION,
        default="20s",
        help="Each check's deadline, on top of any timer that it waits out. Default: 20s.",
    )
    @wraps(function)
    def with_flags(**values: Any) -> None:
        flags = SuiteFlags(*(values.pop(field.name) for field in fields(SuiteFlags)))
        function(flags, **values)

    return with_flags
