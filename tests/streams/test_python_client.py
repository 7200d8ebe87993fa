"""The official Python client, and kr8s."""

import json
import subprocess
import sys

import pytest
from kubernetes import client, config, watch
from kubernetes.stream import portforward, stream

from tests.support.tools import RUNTIME
from tests.support.waiting import wait_until
from .targets import DIRECT, MAIN, ONCE, on
from .tcp import accept, receive

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def api_of(target):
    return client.CoreV1Api(
        target.enter_context(config.new_client_from_config(str(target.kubeconfig)))
    )


def start(target, script, pod="sleeper", **options):
    options.setdefault("command", ["sh", "-c", script])
    options |= {"stdout": True, "_preload_content": False}
    session = stream(api_of(target).connect_get_namespaced_pod_exec, pod, "default", **options)
    target.callback(session.close)
    return session


@on(DIRECT, ONCE)
@pytest.mark.sampled
def test_exec(target):
    session = start(target, "cat; echo err >&2; exit 3", stdin=True, stderr=True)
    session.write_stdin("héllo\n")
    assert session.readline_stdout(30) == "héllo"
    session.close_channel(0)
    session.run_forever(30)
    assert (session.read_stderr(), session.returncode) == ("err\n", 3)


@on(DIRECT, ONCE)
@pytest.mark.parametrize(
    ("program", "code"),
    [("no-such-program", 127), ("/no/such", 127), ("/etc/passwd", 126), ("/etc", 126)],
)
@pytest.mark.sampled
@pytest.mark.full_size
def test_a_program_that_cannot_start_has_a_shells_exit_code(target, program, code):
    # containerd mixes up the errors of starts that fail at once in a container, so share none.
    pod = target.start_pod("exec sleep inf") if target.kind == "stream" else "sleeper"
    session = start(target, "", pod, command=[program])
    session.run_forever(30)
    status = session.peek_channel(3)
    is_runcs_own = (target.kind, RUNTIME) == ("stream", "crio")  # as on a stock node
    assert session.returncode == (255 if is_runcs_own else code), status


def test_any_other_failure_has_the_exit_code_255(target):
    target.configure("--idle-timeout=1s")
    session = start(target, "sleep inf")
    session.run_forever(30)
    assert session.returncode == 255


@on(DIRECT, ONCE)
def test_exec_on_a_terminal(target):
    script = "until [ \"$(stty size 2>&1)\" = '5 9' ]; do sleep 0.05; done; echo sized"
    session = start(target, script, stdin=True, tty=True)
    session.write_channel(4, json.dumps({"Height": 5, "Width": 9}))
    session.run_forever(30)
    assert (session.read_stdout(), session.returncode) == ("sized\r\n", 0)


@on(MAIN, ONCE)
def test_pods_attach_and_logs(target):
    pod = target.start_pod("echo ready; read x; echo got $x", stdin=True)
    api, this = api_of(target), {"name": pod, "namespace": "default"}
    assert client.VersionApi(api.api_client).get_code().minor == "34"
    assert api.read_namespaced_pod(**this).spec.containers[0].stdin
    assert pod in [item.metadata.name for item in api.list_pod_for_all_namespaces().items]
    wait_until(lambda: "ready" in api.read_namespaced_pod_log(**this))
    follower = watch.Watch().stream(api.read_namespaced_pod_log, **this)
    assert next(follower) == "ready"

    streams = {"stdin": True, "stdout": True, "_preload_content": False}
    session = stream(api_of(target).connect_get_namespaced_pod_attach, **this, **streams)
    session.write_stdin("it\n")
    session.run_forever(30)
    assert session.read_stdout() == "got it\n"
    assert list(filter(None, follower)) == ["got it"]

    only = {"field_selector": f"metadata.name={pod}", "timeout_seconds": 30}
    events = watch.Watch().stream(api.list_namespaced_pod, "default", **only)
    assert any(event["object"].status.phase == "Succeeded" for event in events)


def test_a_missing_pod(target):
    with pytest.raises(client.ApiException) as refusal:
        api_of(target).read_namespaced_pod("nobody", "default")
    assert refusal.value.status == 404


@on(MAIN, ONCE)
def test_port_forward(target):
    listener = target.pod_socket()
    listener.listen()
    port, call = listener.getsockname()[1], api_of(target).connect_get_namespaced_pod_portforward
    forward = portforward(call, "sleeper", "default", ports=str(port))
    target.callback(forward.close)
    near = forward.socket(port)
    near.settimeout(30)
    near.sendall(b"ask")
    with accept(target, listener) as pod:
        assert receive(pod, 3) == b"ask"
        pod.sendall(b"answer")
    assert (receive(near), forward.error(port)) == (b"answer", None)


def test_kr8s_which_refuses_long_messages_gets_a_large_output(target):
    script = """if True:  # in a process of its own, since kr8s leaves threads
        import sys, kr8s
        pod = kr8s.objects.Pod.get("sleeper", api=kr8s.api(kubeconfig=sys.argv[1]))
        print(len(pod.exec(["dd", "if=/dev/zero", "bs=1048576", "count=8"]).stdout))"""
    output = subprocess.check_output([sys.executable, "-c", script, target.kubeconfig], timeout=60)
    assert int(output) == 8 * 2**20
