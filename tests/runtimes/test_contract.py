"""One contract, kept by every runtime."""

from contextlib import asynccontextmanager

import pytest

from streamsrv import ExecOptions
from streamsrv.server.runtime.cri.runtime import CriRuntime
from streamsrv.server.runtime.local.podfile import load_manifests
from streamsrv.server.runtime.local.runtime import ProcessRuntime
from streamsrv.server.runtime.oci.runtime import OciRuntime
from streamsrv.testing.contract import check_runtime
from tests.support.oci import bare_containers
from tests.support.server import PODS
from tests.support.tools import RUNTIME, RUNTIME_ENDPOINT


async def test_process(tmp_path):
    await check_runtime(ProcessRuntime(tmp_path, load_manifests(PODS)), "sleeper")


@pytest.mark.lab
@pytest.mark.parametrize("via, skip", [("direct", []), ("stream", ["signals", "timeout"])])
async def test_cri(via, skip):
    """The check `timeout` needs an exit code while a child has the output; `stream` gives none."""
    if (via, RUNTIME) == ("stream", "crio"):  # it gives runc's own exit code for that
        skip = [*skip, "missing-program"]
    await check_runtime(CriRuntime(RUNTIME_ENDPOINT, via), "sleeper", skip=skip)


@pytest.mark.lab
async def test_cri_with_a_pod_under_crun(start_pod):
    await check_runtime(CriRuntime(RUNTIME_ENDPOINT, "direct"), start_pod(runtimeClassName="crun"))


@pytest.mark.lab
@pytest.mark.parametrize("binary", ["runc", "crun"])
async def test_oci(binary, tmp_path):
    with bare_containers(binary, tmp_path) as root:
        await check_runtime(OciRuntime(root, binary), "sleeper")


class ThroughAShell(ProcessRuntime):
    @asynccontextmanager
    async def exec(self, pod, container, command, stdio):
        async with super().exec(pod, container, ["sh", "-c", " ".join(command)], stdio) as process:
            yield process


async def test_the_contract_names_the_rules_that_are_broken(tmp_path):
    runtime = ThroughAShell(tmp_path, load_manifests(PODS))
    with pytest.raises(AssertionError) as raised:
        await check_runtime(runtime, "sleeper", skip=["terminal", "signals"])
    broken = {line.partition(":")[0] for line in str(raised.value).splitlines()}
    assert {"arguments", "exit-code", "missing-program"} <= broken
    assert not {"pods", "stdin", "logs"} & broken


class Careless(ProcessRuntime):
    def exec_with(self, pod, container, command, stdio, options):
        return super().exec_with(pod, container, command, stdio, ExecOptions())


async def test_the_contract_finds_options_that_are_ignored(tmp_path):
    with pytest.raises(AssertionError) as raised:
        await check_runtime(Careless(tmp_path, load_manifests(PODS)), "sleeper", skip=["timeout"])
    broken = {line.partition(":")[0] for line in str(raised.value).splitlines()}
    assert broken >= {"workdir", "env", "user"}


async def test_a_misspelt_rule_is_not_silently_run(tmp_path):
    with pytest.raises(ValueError, match="no such rule: tty"):
        await check_runtime(ProcessRuntime(tmp_path), "sleeper", skip=["tty"])
