"""The sandbox provider, under Inspect's own self-check and in a real evaluation."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from streamsrv import ExecOptions, sync
from tests.streams.targets import LAB_PODS, manifest
from tests.streams.under_kubelet import SOCKET
from tests.support.lab import lab, stopped
from tests.support.node import api, condition, unique
from tests.support.tools import RUNTIME_ENDPOINT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.lab

# The self-check expects these of an image, and the lab's busybox lacks them.
FURNISH = r"""
mkdir -p /usr/bin; ln -s /bin/env /usr/bin/env; touch /etc/group
cd /bin; echo '#!/bin/sh' | tee adduser userdel; chmod +x adduser userdel
echo '[ $1 = -D ] && echo $2:x:2000:2000::/:/bin/sh >> /etc/passwd; echo BusyBox' >> adduser
echo 'sed -i /^$2:/d /etc/passwd' >> userdel
"""
GVISOR = pytest.param("gvisor", marks=[pytest.mark.containerd, pytest.mark.full_size])


@pytest.mark.parametrize("runtime_class", [None, GVISOR], ids=["runc", "gvisor"])
def test_inspects_self_check(serve, monkeypatch, subtests, runtime_class):
    from inspect_ai.util._sandbox import self_check  # importing Inspect takes seconds

    from streamsrv.sandbox import InspectSandbox

    async def check_all():
        environments = await InspectSandbox.sample_init("task", f"pod/{name}", {})
        try:
            for case, check in vars(self_check).items():
                if case.startswith("test_"):
                    with subtests.test(case):
                        await check(environments["default"])
                    ran.append(case)
        finally:
            await InspectSandbox.sample_cleanup("task", None, environments, False)

    options = {"securityContext": {"runAsUser": 1000}, "workingDir": "/tmp"}
    pod = manifest(name := unique("check"), "sleep inf", runtime_class=runtime_class, **options)
    api("POST", LAB_PODS, pod | {"spec": pod["spec"] | {"nodeName": "real"}})
    wait_until(lambda: condition(api("GET", f"{LAB_PODS}/{name}"), "Ready") == "True", 90)
    server, ran = serve("--runtime=cri", "--allow-exec-as=any"), []
    monkeypatch.setenv("KUBECONFIG", str(server.kubeconfig))
    furnished = sync.Client().run(name, ["sh", "-ec", FURNISH], options=ExecOptions(user="0"))
    assert furnished.exit_code == 0
    asyncio.run(check_all())
    assert len(ran) >= 50
    api("DELETE", f"{LAB_PODS}/{name}")


TASK = """
import asyncio, pathlib
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def steps():
    async def solve(state, generate):
        for step in range(6):
            if step == 2:
                pathlib.Path("under-way").touch()
            # Step 2 ends while the API server is away.
            script = f"echo {step} >> /tmp/steps; [ {step} != 2 ] || cat /tmp/gate; cat /tmp/given"
            assert (await sandbox().exec(["sh", "-c", script])).stdout == "given"
        pathlib.Path("steps").write_text(await sandbox().read_file("/tmp/steps"))
        return state
    return solve

@task
def counting():
    sample = Sample("count", files={"/tmp/given": "given"}, setup="#!/bin/sh\\nmkfifo /tmp/gate")
    return Task([sample], solver=steps(), sandbox=("streamsrv", "pod.yaml"))
"""


@pytest.mark.disruptive
def test_an_evaluation_loses_no_step_when_the_api_server_is_killed(serve, tmp_path):
    pod = manifest(prefix := unique("sample"), "sleep inf")
    (tmp_path / "pod.yaml").write_text(
        json.dumps(pod | {"spec": pod["spec"] | {"nodeName": "real"}})
    )
    (tmp_path / "task.py").write_text(TASK)
    server = serve("--runtime=cri", f"--cri-listen={SOCKET}", "--builtins")
    direct = sync.Client(server.kubeconfig)
    argv = [Path(sys.executable).with_name("inspect"), "eval", "task.py", "--display=plain"]
    env = os.environ | {"XDG_DATA_HOME": str(tmp_path), "INSPECT_EVAL_MODEL": "none/none"}

    def pods():
        items = api("GET", LAB_PODS, labelSelector="streamsrv/inspect")["items"]
        return [name for pod in items if (name := pod["metadata"]["name"]).startswith(prefix)]

    with ExitStack() as stack:
        lab("cri", SOCKET)
        stack.callback(lab, "cri", RUNTIME_ENDPOINT)
        evaluation = stack.enter_context(subprocess.Popen(argv, cwd=tmp_path, env=env))
        stack.callback(evaluation.kill)
        wait_until(lambda: (tmp_path / "under-way").exists() or evaluation.poll() is not None, 120)
        (name,) = pods()
        wait_until(lambda: direct.read_file(name, "/tmp/steps") == b"0\n1\n2\n")
        with stopped("apiserver"):
            assert direct.run(name, ["sh", "-c", ": > /tmp/gate"]).exit_code == 0
        assert evaluation.wait(120) == 0
        assert (tmp_path / "steps").read_text().split() == [*"012345"]
        wait_until(lambda: not pods(), 60)
