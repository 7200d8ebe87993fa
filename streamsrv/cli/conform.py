"""`streamsrv conform`: run the conformance suite against a server, a proxy or a runtime."""

from pathlib import Path
from typing import get_args

import click
import trio

from streamsrv.common.values import socket_path
from streamsrv.conform.checks import CHECKS
from streamsrv.conform.runner import Finding, OnFinding, run_checks
from streamsrv.conform.sandbox import open_sandbox, rule_out_stop
from streamsrv.conform.survey import survey_pod, survey_sandbox, sweep
from streamsrv.conform.target import Dialect, Target
from streamsrv.wire.kubeconfig.loading import load_kubeconfig
from . import console
from .clusterflags import kubeconfig_option
from .suite import SuiteFlags, suite_options
from .target import ClientCommand


@click.command(cls=ClientCommand)
@click.option("--pod", metavar="NAME", help="A running pod that has busybox.")
@click.option("-n", "--namespace", help="Default: that of the context.")
@click.option("-c", "--container", help="Default: the pod's first.")
@click.option(
    "--dialect",
    type=click.Choice(get_args(Dialect)),
    default="apiserver",
    help="Whose routes the kubeconfig's server has, or cri for a bare runtime. Default: apiserver.",
)
@click.option("--runtime-endpoint", metavar="unix:///PATH", help="cri: the runtime's socket.")
@click.option("--image", help="cri: an image that has busybox. It is pulled if need be.")
@suite_options
@kubeconfig_option
@click.option("--context", help="Default: the kubeconfig's current one.")
def command(
    flags: SuiteFlags,
    pod: str | None,
    namespace: str | None,
    container: str | None,
    dialect: Dialect,
    runtime_endpoint: str | None,
    image: str | None,
    kubeconfig: Path | None,
    context: str | None,
) -> None:
    """Check any streaming server, proxy or container runtime.

    The checks run commands in the pod and add lines to its log, so use one made for the purpose.
    With --dialect cri they make and remove their own. Exits 1 if a check fails, and 2 if none could
    be run.

    \b
    Examples:
      streamsrv conform --pod sleeper
      streamsrv conform --pod sleeper --only tty --only 'version.*.spdy'
      streamsrv conform --pod sleeper --dialect kubelet --kubeconfig node.yaml --junit out.xml
      streamsrv conform --dialect cri --runtime-endpoint unix:///run/crio/crio.sock --image busybox
      streamsrv conform --pod sleeper --baseline known.json
    """
    checks = flags.select(CHECKS)

    async def in_pod(on_finding: OnFinding) -> list[Finding]:
        config = load_kubeconfig(kubeconfig, context)
        name = (pod or "").removeprefix("pod/")
        target = Target(dialect, namespace or config.namespace, name, container or "")
        testbed = await survey_pod(config.endpoint(), target)
        try:
            return await run_checks(checks, testbed.bind, flags.timeout, on_finding)
        finally:
            with trio.CancelScope(shield=True):
                if problem := await sweep(testbed):
                    _warn(problem)

    async def in_runtime(on_finding: OnFinding) -> list[Finding]:
        async with open_sandbox(socket_path(runtime_endpoint or ""), image or "", _warn) as sandbox:
            testbed = await survey_sandbox(sandbox)
            findings = await run_checks(checks, testbed.bind, flags.timeout, on_finding)
            if any(finding.verdict == "fail" for finding in findings):
                await rule_out_stop(sandbox)
            return findings

    if dialect == "cri":
        if not (runtime_endpoint and image):
            raise click.UsageError("--dialect cri needs --runtime-endpoint and --image")
        if pod or namespace or container:
            raise click.UsageError("--dialect cri makes its own pod, so leave out --pod, -n and -c")
    elif runtime_endpoint or image:
        raise click.UsageError("--runtime-endpoint and --image need --dialect cri")
    elif not pod:
        raise click.UsageError("name a pod with --pod")
    flags.run(len(checks), in_runtime if dialect == "cri" else in_pod)


def _warn(problem: str) -> None:
    console.note(f"warning: {problem}")
