"""`streamsrv conform-client`: run the conformance suite against a client."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click

from streamsrv.conform.clients.checks import CLIENT_CHECKS
from streamsrv.conform.clients.trial import ClientUnderTest
from streamsrv.conform.runner import Finding, OnFinding, run_checks
from .suite import SuiteFlags, suite_options


@click.command("conform-client", context_settings={"allow_interspersed_args": False})
@suite_options
@click.argument("client", nargs=-1, metavar="-- CLIENT [ARG]...")
def command(flags: SuiteFlags, client: Sequence[str]) -> None:
    """Check any client of exec, against a scripted server that has the pod demo.

    For each check, the client is run with KUBECONFIG set and a command appended. It must exec that
    in the pod, pass on stdin, stdout and stderr, and exit with the command's code. Exits 1 if a
    check fails, and 2 if none could be run.

    \b
    Examples:
      streamsrv conform-client -- kubectl exec -i demo --
      streamsrv conform-client --only status --junit out.xml -- ./my-client --pod demo
    """
    checks = flags.select(CLIENT_CHECKS)
    if not client:
        raise click.UsageError("give the client's command line after --")
    if not shutil.which(client[0]):
        raise click.UsageError(f"the client {client[0]!r} is not a program that can be run")

    async def work(on_finding: OnFinding) -> list[Finding]:
        with tempfile.TemporaryDirectory(prefix="streamsrv-conform-") as folder:
            under_test = ClientUnderTest(client, Path(folder))
            await under_test.survey(flags.timeout)
            return await run_checks(checks, under_test.bind, flags.timeout, on_finding)

    flags.run(len(checks), work)
