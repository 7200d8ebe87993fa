"""A state folder of format 1 opens whole."""

import json
import re
import ssl
import subprocess
from pathlib import Path

import pytest

from tests.server.wire import ask, connect, credentials
from tests.support.tools import STREAMSRV
from tests.support.waiting import wait_until
from . import snapshot
from .apiserver import ApiServer
from .stored import FIXTURES

PODS = "/api/v1/namespaces/default/pods"
SLEEPER = """\
kind: Pod
metadata: {name: sleeper, labels: {app: sleeper}}
spec:
  containers: [{name: main, command: [sh, -c, "echo hello; exec sleep inf"]}]
"""


@pytest.fixture
def files(tmp_path):
    """The folders of a server, a node and a user, with new keys."""
    snapshot.restore(json.loads((FIXTURES / "state-1.json").read_text()), tmp_path)
    return tmp_path


def contents(folder, *patterns):
    paths = [path for pattern in patterns for path in folder.glob(pattern)]
    return {path: (path.stat().st_mode, path.read_bytes()) for path in paths if path.is_file()}


def certificate_in(path):
    return ssl.PEM_cert_to_DER_cert(re.search(snapshot.CERTIFICATE, path.read_text())[0])


def test_the_folder_of_a_server_that_was_killed(files, serve):
    state = files / "server/state"
    kept = contents(state, "*.crt", "*.key", "format", "logs/*/*/*/*")
    kubeconfigs = [
        (state / "kubeconfig").read_text(),
        (files / "alice/alice.kubeconfig").read_text(),
    ]
    with subprocess.Popen(["sleep", "inf"], start_new_session=True) as container:
        try:
            (note,) = (state / "running").iterdir()
            start_time = Path(f"/proc/{container.pid}/stat").read_text().split()[21]
            boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            name = note.name.format(pid=container.pid, start_time=start_time, boot_id=boot_id)
            note = note.rename(note.with_name(name))
            (files / "pods.yaml").write_text(SLEEPER)
            flags = [f"--pods={files}/pods.yaml", "--allow-group=ops"]
            server = serve(*flags, folder=state.parent)
            assert container.wait(30) == -9
        finally:
            container.kill()
    assert not note.exists()
    assert (
        len(kept) == 9 and kept.items() <= contents(state, "*.*", "format", "logs/*/*/*/*").items()
    )

    def on_new_port(kubeconfig):
        return re.sub(r"(?<=127\.0\.0\.1:)\d+", str(server.port), kubeconfig)

    assert server.kubeconfig.read_text() == on_new_port(kubeconfigs[0])
    (old := files / "old.kubeconfig").write_text(on_new_port(kubeconfigs[1]))
    logs = [*STREAMSRV, "logs", f"--kubeconfig={old}", "--previous", "sleeper"]
    previous = subprocess.check_output(logs, text=True, timeout=120)
    assert previous == "last"  # as with the kubelet, a rotated file is kept but is not served
    assert wait_until(lambda: server.request(f"{PODS}/sleeper/log").body) == b"hello\n"
    assert (
        ask(server, "h2", "/healthz", tls=credentials(server, "alice", files / "alice"))[0] == 200
    )


def test_the_folder_of_a_node(files, serve):
    state = files / "node/state"
    patterns = "*.crt", "*.key", "node/*", "logs/*/*/*/0.log"
    kept = contents(state, *patterns)
    (log,) = state.glob("logs/*/*/*/*")
    with ApiServer(files / "cluster") as api:
        node = serve(*api.node_flags(files), folder=state.parent)
        previous = f"{PODS}/assigned/log?previous=true"
        wait_until(lambda: node.request(previous).status == 200)
        assert node.request(previous).body == log.read_bytes().rpartition(b" ")[2]
        with connect(node, credentials(node, "client", api.folder, api.folder / "ca.crt")) as sock:
            assert sock.getpeercert(binary_form=True) == certificate_in(state / "node/serving.pem")
        node.stop()
    assert api.callers == {certificate_in(state / "node/client.pem")}
    assert not api.signed
    assert contents(state, *patterns) == kept
