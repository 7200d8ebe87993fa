"""`streamsrv conform`: run the conformance suite against a server."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import click
import trio

from ..client.config import load_kubeconfig
from ..client.http import Endpoint
from ..conform import report
from ..conform.check import Check
from ..conform.checks import CHECKS, matching
from ..conform.runner import Finding, run_checks
from ..conform.survey import survey, sweep
from ..conform.target import Dialect, Target
from ..errors import StreamError
from . import console
from .params import DURATION, FILE
from .target import ClientCommand, kubeconfig_option


class _CannotRun(click.ClickException):
    """An error that keeps the suite from running or from writing its report."""

    exit_code = 2  # 1 means that a check has failed


@click.command(cls=ClientCommand)
@click.option("--pod", metavar="NAME", help="A running pod that has busybox.")
@click.option("-n", "--namespace", help="Default: that of the context.")
@click.option("-c", "--container", help="Default: the pod's first.")
@click.option(
    "--dialect",
    type=click.Choice(["apiserver", "kubelet"]),
    default="apiserver",
    help="Whose routes the kubeconfig's server has. Default: apiserver.",
)
@click.option(
    "--only",
    metavar="PATTERN",
    multiple=True,
    help="Run a family such as tty, a check, or those that match a glob. May be repeated.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
@click.option("--junit", type=FILE, help="Also write the results to this file, as JUnit XML.")
@click.option("--list", "list_only", is_flag=True, help="Print the checks, and run none.")
@click.option(
    "--timeout",
    type=DURATION,
    default="20s",
    help="Each check's deadline, on top of any timer that it waits out. Default: 20s.",
)
@kubeconfig_option
@click.option("--context", help="Default: the kubeconfig's current one.")
def command(
    pod: str | None,
    namespace: str | None,
    container: str | None,
    dialect: Dialect,
    only: Sequence[str],
    as_json: bool,
    junit: Path | None,
    list_only: bool,
    timeout: float,
    kubeconfig: Path | None,
    context: str | None,
) -> None:
    """Check any streaming server, through one of its pods.

    The checks run commands in the pod and add lines to its log, so use one made for the purpose.
    Exits 1 if a check fails, and 2 if none could be run.

    \b
    Examples:
      streamsrv conform --pod sleeper
      streamsrv conform --pod sleeper --only tty --only 'version.*.spdy'
      streamsrv conform --pod sleeper --dialect kubelet --kubeconfig node.yaml --junit out.xml
    """
    checks = _select(only)
    if list_only:
        for check in checks:
            click.echo(f"{check.name:37} {check.level:8} {check.statement}")
        return
    if not pod:
        raise click.UsageError("name a pod with --pod")
    if not timeout:
        raise click.UsageError("--timeout must be more than 0")
    if junit:
        _write(junit, b"")  # report a bad path before the run, not after it

    async def conform() -> int:
        began = trio.current_time()
        config = load_kubeconfig(kubeconfig, context)
        name = pod.removeprefix("pod/")
        target = Target(dialect, namespace or config.namespace, name, container or "")
        findings = await _run(config.endpoint(), target, checks, timeout)
        seconds = trio.current_time() - began
        if junit:
            _write(junit, report.as_junit(findings, seconds))
        click.echo(report.as_json(findings) if as_json else report.as_text(findings, seconds))
        return int(any(finding.verdict == "fail" for finding in findings))

    try:
        console.run(conform)
    except StreamError as error:
        raise _CannotRun(str(error)) from None


def _select(patterns: Sequence[str]) -> list[Check]:
    names: set[str] = set()
    for pattern in patterns:
        if not (found := matching(pattern)):
            raise click.UsageError(f"no check matches {pattern!r}; see --list")
        names.update(check.name for check in found)
    return [check for check in CHECKS if check.name in names or not patterns]


def _write(path: Path, data: bytes) -> None:
    try:
        path.write_bytes(data)
    except OSError as error:
        raise _CannotRun(f"cannot write {path}: {error.strerror}") from None


async def _run(
    endpoint: Endpoint, target: Target, checks: Sequence[Check], timeout: float
) -> list[Finding]:
    testbed = await survey(endpoint, target)
    done = itertools.count(1)

    def show_progress(finding: Finding) -> None:
        click.echo(report.progress(finding, next(done), len(checks)), err=True)

    try:
        return await run_checks(testbed, checks, timeout, show_progress)
    finally:
        with trio.CancelScope(shield=True):
            if problem := await sweep(testbed):
                console.note(f"warning: {problem}")
