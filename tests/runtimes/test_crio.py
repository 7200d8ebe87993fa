"""`--exec-via auto` beside a stand-in for CRI-O, whose container is a real one."""

import json
import shutil
import subprocess

import grpc
import pytest

from streamsrv.server.runtime.cri import api_pb2 as api
from tests.support.oci import bare_container
from .fake_cri import FakeCri


def crio(bundle, pid, handler, config):
    """Answers in the shape of CRI-O's: a container's verbose status does not name its runtime."""
    spec = json.loads((bundle / "config.json").read_text())
    container = {"id": bundle.name, "metadata": {"name": "main"}, "state": api.CONTAINER_RUNNING}
    info = {"sandboxID": "s", "pid": pid, "runtimeSpec": spec, "privileged": False}
    metadata = {"name": "sleeper", "namespace": "default", "uid": "u"}
    answers = {
        "Status": api.RuntimeStatusResponse(info={"config": json.dumps(config)}),
        "ListPodSandbox": api.ListPodSandboxResponse(items=[{"id": "s", "metadata": metadata}]),
        "PodSandboxStatus": api.PodSandboxStatusResponse(
            status={"id": "s", "runtime_handler": handler}, info={"info": '{"pid": 0}'}
        ),
        "ListContainers": api.ListContainersResponse(
            containers=[container | {"pod_sandbox_id": "s"}]
        ),
        "ContainerStatus": api.ContainerStatusResponse(
            status=container | {"started_at": 1}, info={"info": json.dumps(info)}
        ),
    }

    def answer(method, request, context):
        if method not in answers:
            context.abort(grpc.StatusCode.INTERNAL, "the test has no streaming server")
        return answers[method]

    return answer


@pytest.mark.lab
@pytest.mark.parametrize(
    ("binary", "handler", "choice"),
    [
        ("crun", "", "direct"),
        ("runc", "runc", "direct"),
        ("runc", "kata", "via stream: its OCI runtime is kata"),
        ("runc", "gvisor", "via stream: its OCI runtime is /bin/runsc"),
        ("crun", None, "via stream: its OCI runtime is not named"),
    ],
    ids=["default", "runtime-class", "vm", "unknown-program", "old-version"],
)
def test_auto_uses_the_runtime_that_crio_names(serve, connect, tmp_path, binary, handler, choice):
    def runtime(path, kind="oci"):
        return {"RuntimePath": path, "RuntimeType": kind, "RuntimeRoot": f"{tmp_path}/root"}

    runtimes = {"crun": runtime(shutil.which("crun"), ""), "runc": runtime(shutil.which("runc"))}
    runtimes |= {"kata": runtime(shutil.which("runc"), "vm"), "gvisor": runtime("/bin/runsc")}
    config = {"sandboxImage": "pause"}
    if handler is not None:
        config["crio"] = {"DefaultRuntime": "crun", "Runtimes": runtimes}
    with bare_container(binary, tmp_path, {}) as name:
        state = subprocess.check_output([binary, f"--root={tmp_path}/root", "state", name])
        answer = crio(tmp_path / name, json.loads(state)["pid"], handler, config)
        with FakeCri(tmp_path / "crio.sock", answer) as cri:
            server = serve("--runtime=cri", f"--runtime-endpoint={cri.endpoint}")
            for flavour in "websocket", "spdy":
                done = connect(server, flavour).run("exec", "sleeper", "--", "cat", "/proc/1/comm")
                assert done.stdout == (b"sleep\n" if choice == "direct" else b""), done.stderr
    assert server.log.count(f"default/sleeper/main goes {choice}") == 1
    server.wait_for_log(" goes ")
    assert (f"/{binary} --root {tmp_path}/root" in server.log) == (choice == "direct")
