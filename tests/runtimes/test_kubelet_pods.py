"""`--runtime cri` finds the kubelet, and shows pods as that kubelet's cluster does."""

import shutil
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack

import pytest

from streamsrv import Container
from streamsrv.server.cluster.kubelet import find_kubelet
from streamsrv.server.cluster.podobjects import ClusterCriRuntime
from streamsrv.server.runtime.cri.podspecs import outline_of_spec
from streamsrv.server.runtime.cri.podstates import container_states
from tests.streams.targets import LAB_PODS
from tests.support.node import api
from tests.support.tools import LAB, RUNTIME_ENDPOINT
from tests.support.waiting import wait_until
from .fake_cri import FakeCri

WHO = ["sh", "-c", "echo $WHO"]
KR8S_EXEC = """
import kr8s.objects, sys
pod = kr8s.objects.Pod.get("sleeper", "default", api=kr8s.api(kubeconfig=sys.argv[1]))
print(pod.exec(["echo", "hi"]).stdout.decode(), end="")
"""


def named(name, **fields):
    return {"name": name, "env": [{"name": "WHO", "value": name}], **fields}


@pytest.fixture
def start_kubelet(tmp_path):
    """Start a process that has a kubelet's name and the given flags, and only waits."""
    shutil.copy("/bin/sh", tmp_path / "kubelet")
    tmp_path.chmod(0o755)
    with ExitStack() as stack:

        def start(*flags, under=(), **options):
            argv = [*under, "./kubelet", "-c", "echo; read line", *flags]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = stack.enter_context(subprocess.Popen(argv, cwd=tmp_path, **pipes, **options))
            stack.callback(process.kill)
            assert process.stdout.readline() == b"\n"
            return process

        yield start


@pytest.fixture
def unused_runtime(tmp_path):
    """The lab's containerd, at an endpoint that the lab's kubelet does not use."""
    with FakeCri(tmp_path / "cri.sock", lambda *_: None, RUNTIME_ENDPOINT) as cri:
        yield cri.endpoint


def test_flags_are_read_as_the_kubelet_reads_them(start_kubelet, tmp_path):
    (tmp_path / "link.sock").symlink_to("cri.sock")
    start_kubelet(
        *("--kubeconfig=/overridden", "--fail-swap-on", "--kubeconfig", "etc/config"),
        *("--hostname_override= Node-1", f"--container-runtime-endpoint={tmp_path}/link.sock"),
    )
    found = find_kubelet([f"unix://{tmp_path}/cri.sock"])
    assert (found.path("kubeconfig"), found.node) == (tmp_path / "etc/config", "node-1")
    assert find_kubelet([f"unix://{tmp_path}/other.sock"]) is None


def test_the_endpoint_may_come_from_its_files(start_kubelet, tmp_path):
    (tmp_path / "drop-ins").mkdir()
    names = ["main.yaml", "drop-ins/1.conf", "drop-ins/2.conf", "drop-ins/3.conf.bak"]
    for name in names:
        (tmp_path / name).write_text(f"containerRuntimeEndpoint: unix://{tmp_path}/{name}.sock")
    start_kubelet("--config=main.yaml", "--config-dir=drop-ins", "--kubeconfig=/config")
    found = [find_kubelet([f"unix://{tmp_path}/{name}.sock"]) for name in names]
    assert [each and each.node for each in found] == [
        None,
        None,
        socket.gethostname().lower(),
        None,
    ]


@pytest.mark.lab  # for its root
def test_a_process_of_another_user_or_in_a_container_is_no_kubelet(start_kubelet, tmp_path):
    endpoint = f"unix://{tmp_path}/cri.sock"
    flags = "--kubeconfig=config", f"--container-runtime-endpoint={endpoint}"
    start_kubelet(*flags, user=65534)
    start_kubelet(*flags, under=["unshare", "--mount"])
    assert find_kubelet([endpoint]) is None
    start_kubelet(*flags)
    assert find_kubelet([endpoint])


@pytest.mark.lab
@pytest.mark.full_size
def test_kr8s_can_exec_with_and_without_a_kubelet(serve, unused_runtime):
    for endpoint in RUNTIME_ENDPOINT, unused_runtime:
        server = serve("--runtime=cri", f"--runtime-endpoint={endpoint}")
        argv = [sys.executable, "-c", KR8S_EXEC, server.kubeconfig]
        assert subprocess.check_output(argv, timeout=30) == b"hi\n"


@pytest.mark.lab
def test_the_kubelets_credentials_decide_nobodys_access(serve):
    server = serve("--runtime=cri")
    server.wait_for_log("pods on the node real")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.load_verify_locations(cadata=b"".join(server.endpoint.tls.get_ca_certs(True)))
    token = {"Authorization": "Bearer nobody-token"}  # the cluster knows it, and would say 403
    assert server.request("/api/v1/pods", headers=token, tls=tls).status == 401


@pytest.mark.lab
def test_a_kubelet_that_starts_later(
    serve, connect, start_pod, start_kubelet, unused_runtime, tmp_path
):
    once = named("once", command=["true"])
    pod = start_pod(named("main"), init=[once, named("side", restartPolicy="Always")])
    server = serve("--runtime=cri", f"--runtime-endpoint={unused_runtime}")
    kubectl = connect(server)
    assert kubectl.output("get", "pod", pod, "--no-headers").split()[1:3] == ["2/2", "Running"]
    assert kubectl.output("exec", pod, "--", *WHO) == "side\n"
    flags = "--kubeconfig=config", "--hostname-override=real"
    start_kubelet(*flags, f"--container-runtime-endpoint={unused_runtime}")
    server.wait_for_log("cannot read the kubeconfig")
    shutil.copy(LAB / "node.kubeconfig", tmp_path / "config")
    wait_until(lambda: kubectl.output("exec", pod, "--", *WHO) == "main\n")


@pytest.mark.lab
def test_without_a_kubelet_the_servers_own_kubeconfig_is_used(serve, connect, unused_runtime):
    flags = f"--cluster-kubeconfig={LAB}/admin.kubeconfig", "--node-name=real"
    kubectl = connect(serve("--runtime=cri", f"--runtime-endpoint={unused_runtime}", *flags))
    question = "get", "pod", "sleeper", "-ojsonpath={.spec.schedulerName}"
    wait_until(lambda: kubectl.output(*question) == "default-scheduler")


@pytest.mark.lab
def test_an_api_server_that_never_answers(serve, connect, start_kubelet, unused_runtime, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        config = (LAB / "node.kubeconfig").read_text()
        (tmp_path / "config").write_text(config.replace(":6443", f":{mute.getsockname()[1]}"))
        start_kubelet("--kubeconfig=config", f"--container-runtime-endpoint={unused_runtime}")
        server = serve("--runtime=cri", f"--runtime-endpoint={unused_runtime}")
        server.wait_for_log("the kubelet's kubeconfig")
        assert connect(server).sh("echo hi") == "hi\n"


@pytest.mark.lab
async def test_a_pod_that_claims_anothers_uid_does_not_get_its_containers(nursery):
    """The claim is not made in the lab's cluster, whose kubelet would soon delete such a pod."""
    await nursery.start((runtime := ClusterCriRuntime(None, None, RUNTIME_ENDPOINT)).run)
    await runtime.pods()
    claimant = api("GET", f"{LAB_PODS}/sleeper")
    annotations = {"kubernetes.io/config.mirror": claimant["metadata"]["uid"]}
    claimant["metadata"] |= {"name": "claimant", "uid": "other", "annotations": annotations}
    runtime._apply("ADDED", claimant)
    states = {pod.name: [c.state for c in pod.containers] for pod in await runtime.pods()}
    assert (states["sleeper"], states["claimant"]) == (["running"], ["waiting"])


def test_a_container_that_the_last_known_spec_lacks_is_still_there():
    outline = outline_of_spec({"containers": [{"name": "main"}]})
    runs = {name: Container(name, id=name) for name in ("main", "debugger")}
    shown = container_states(outline, runs, is_up=True)
    assert [(c.id, c.ephemeral) for c in shown] == [("main", False), ("debugger", True)]
