"""With a relay, a part that cannot start costs only itself, is reported, and is tried again."""

import json
import os
import signal
import socket
import subprocess
from contextlib import contextmanager
from urllib.parse import urlsplit

import grpc
import pytest

from streamsrv.install.proof import server_metrics
from streamsrv.install.status import report
from streamsrv.server.runtime.cri import api_pb2 as api
from tests.support.lab import lab
from tests.support.tools import RUNTIME_ENDPOINT, STREAMSRV
from tests.support.waiting import wait_until
from .test_fallback import is_ours
from .test_tokens import session, sleeper  # noqa: F401

pytestmark = pytest.mark.lab
BREAKING = "server/api/app.py", "import trio", "import missing"
MENDING = "server/api/app.py", "import missing", "import trio"


class Relay:
    """A server with a relay, as its kubelet and its operator see it."""

    def __init__(self, serve, folder, container):
        self.endpoint = f"unix://{folder}/s.sock"
        self._serve, self._container = serve, container

    def start(self, *flags, **options):
        flags = "--runtime=cri", f"--cri-listen={self.endpoint}", *flags
        self.server = self._serve(*flags, wait=False, **options)
        wait_until(lambda: "Open sessions" in (text := self.status()) and "not started" not in text)

    def operate(self, *words):
        argv = [*STREAMSRV, *words, f"--cri-listen={self.endpoint}"]
        return subprocess.run(argv, capture_output=True, text=True, timeout=100)

    def status(self):
        facts, problems = report(self.endpoint)
        return "\n".join(facts + problems)

    def parts_down(self):
        lines = server_metrics(self.endpoint).decode().splitlines()
        parts = [line for line in lines if line.startswith("streamsrv_part_up")]
        assert len(parts) == 4
        return {line.split('"')[1] for line in parts if line.endswith(" 0.0")}

    def exec_url(self, *command):
        request = api.ExecRequest(container_id=self._container, cmd=command, stdout=True)
        with grpc.insecure_channel(self.endpoint, [("grpc.default_authority", "x")]) as channel:
            rpc = channel.unary_unary("/runtime.v1.RuntimeService/Exec")
            return api.UrlResponse.FromString(rpc(request.SerializeToString(), timeout=60)).url

    def who_serves(self):
        url = self.exec_url("echo", "hi")
        assert session(url) == b"hi\n"
        return "streamsrv" if is_ours(url) else "containerd"

    def reports(self, part, cause):
        self.server.wait_for_log(f"the part '{part}' is down")
        assert cause in self.server.log
        done = self.operate("status")
        [line] = [each for each in done.stdout.splitlines() if f"'{part}' is down" in each]
        assert (done.returncode, cause in line) == (1, True), line

    def recovers(self):
        wait_until(lambda: not self.parts_down())
        if "the part 'port' is down" in self.server.log:  # it is up only once it is served
            assert self.server.kubeconfig.exists()
        self.server.wait_ready()
        assert self.server.request("/healthz").status == 200
        assert self.who_serves() == "streamsrv"
        assert "is up again" in self.server.log


@pytest.fixture
def relay(serve, sleeper, tmp_path):  # noqa: F811
    return Relay(serve, tmp_path, sleeper)


@contextmanager
def full_disk(folder):
    """Yields a function that makes room."""
    folder.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", folder], check=True)
    try:
        subprocess.run(["dd", "if=/dev/zero", f"of={folder}/ballast"], capture_output=True)
        yield (folder / "ballast").unlink
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_taken_port_costs_only_direct_clients(relay):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        relay.start(f"--listen=127.0.0.1:{port}")
        relay.reports("port", "Address already in use")
        assert (relay.parts_down(), relay.who_serves()) == ({"port"}, "streamsrv")
        issued_before = relay.exec_url("echo", "kept")
    relay.recovers()
    assert urlsplit(relay.server.endpoint.url).port == port
    assert session(issued_before) == b"kept\n"


def test_a_full_state_disk_costs_only_direct_clients_and_jobs(relay, tmp_path):
    with full_disk(tmp_path / "server/state") as make_room:
        relay.start("--builtins", f"--audit-log={tmp_path}/audit", folder=tmp_path / "server")
        relay.reports("state", "No space left on device")
        assert (relay.parts_down(), relay.who_serves()) == ({"state", "port"}, "streamsrv")
        assert json.loads((tmp_path / "audit").read_text().splitlines()[0])["outcome"] == "started"
        job = "streamsrv:run", "--job=once", "--", "echo", "ran"
        assert session(relay.exec_url(*job)) == b""
        make_room()
        relay.recovers()
        assert session(relay.exec_url(*job)) == b"ran\n"


@pytest.mark.parametrize("fallback", ["allow", "refuse"])
@pytest.mark.sampled
def test_a_worker_that_cannot_start_leaves_sessions_to_the_fallback(relay, installed, fallback):
    edit, options = installed
    edit(*BREAKING)
    relay.start(f"--cri-fallback={fallback}", **options)
    relay.reports("workers", "No module named 'missing'")
    assert 'streamsrv_part_up{part="workers"} 0.0' in relay.operate("status", "--metrics").stdout
    assert relay.parts_down() == {"workers"}
    if fallback == "allow":
        assert relay.who_serves() == "containerd"
    else:
        with pytest.raises(grpc.RpcError, match="--cri-fallback"):
            relay.who_serves()
    edit(*MENDING)
    relay.recovers()


def test_no_session_escapes_an_audit_log_that_cannot_be_opened(relay, tmp_path):
    relay.start(f"--audit-log={tmp_path}/missing/audit")
    relay.reports("audit", "No such file or directory")
    with pytest.raises(Exception, match="503"):
        relay.who_serves()
    (tmp_path / "missing").mkdir()
    relay.recovers()
    assert "started" in (tmp_path / "missing/audit").read_text()


def test_a_reload_of_code_that_cannot_start_fails_as_a_command(relay, installed):
    edit, options = installed
    relay.start(**options)
    worker = relay.server.worker
    edit(*BREAKING)
    done = relay.operate("reload")
    assert (done.returncode, "No module named 'missing'" in done.stderr) == (1, True)
    assert (relay.server.workers, relay.parts_down()) == ([worker], set())
    assert relay.who_serves() == "streamsrv"
    edit(*MENDING)
    assert relay.operate("reload").returncode == 0
    wait_until(lambda: worker not in relay.server.workers)


def test_a_state_disk_that_hangs_holds_up_neither_the_relay_nor_the_workers(relay, tmp_path):
    (tmp_path / "state").mkdir()
    os.mkfifo(tmp_path / "state/format")
    flags = "--runtime=cri", f"--cri-listen={relay.endpoint}"
    relay.server = relay._serve(*flags, folder=tmp_path, wait=False)
    wait_until(lambda: "Open sessions" in (text := relay.status()) and "workers" not in text)
    assert (relay.parts_down(), relay.who_serves()) == ({"state", "port"}, "streamsrv")
    relay.server.process.send_signal(signal.SIGTERM)
    assert relay.server.process.wait(60) == 0


@pytest.mark.disruptive
def test_a_kubelet_runs_pods_through_all_three_faults(relay, installed, tmp_path, admin, start_pod):
    edit, options = installed
    edit(*BREAKING)
    with socket.create_server(("127.0.0.1", 0)) as taken, full_disk(tmp_path / "server/state"):
        listen = f"--listen=127.0.0.1:{taken.getsockname()[1]}"
        relay.start(listen, folder=tmp_path / "server", **options)
        try:
            lab("cri", relay.endpoint)
            wait_until(lambda: "The kubelet is under streamsrv" in relay.status())
            pod = start_pod()
            assert admin.output("exec", pod, "--", "echo", "hi") == "hi\n"
            admin.output("delete", "pod", pod)
            assert relay.parts_down() == {"state", "port", "workers"}
        finally:
            lab("cri", RUNTIME_ENDPOINT)
