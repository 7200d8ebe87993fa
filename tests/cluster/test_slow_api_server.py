import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

import pytest

from tests.support.kubectl import Kubectl
from tests.support.tools import LAB
from .support import container, echoes, in_phase, start, wait_for_event

pytestmark = pytest.mark.lab


@contextmanager
def valve(is_open):
    """A port that leads to the API server, and passes bytes only while the event is set."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection(("127.0.0.1", 6443)) as server:
                other = {server: self.request, self.request: server}
                while data := (source := select.select(other, [], [])[0][0]).recv(65536):
                    is_open.wait()
                    other[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever).start()
        try:
            yield relay.server_address[1]
        finally:
            is_open.set()
            relay.shutdown()


def test_a_stalled_api_server_holds_up_no_session(new_node, tmp_path):
    node, gate, is_open = new_node, tmp_path / "gate", threading.Event()
    is_open.set()
    with valve(is_open) as port, Kubectl(node.kubeconfig) as kubectl:
        config = (LAB / "admin.kubeconfig").read_text().replace(":6443", f":{port}")
        (path := tmp_path / "through-valve").write_text(config)
        node.start(f"--cluster-kubeconfig={path}")
        job = container(f"until [ -e {gate} ]; do sleep 0.1; done; exit 3")
        node.wait_for_pod(start(node, job, name="job", restartPolicy="Never"))
        node.wait_for_pod(start(node, name="steady"))
        session = kubectl.start("exec", "-i", "steady", "--", "cat")
        assert echoes(session, b"before")

        is_open.clear()
        gate.touch()
        node.wait_for_log("exited with code 3")  # so a status and an event are now stuck
        assert echoes(session, b"during")
        assert kubectl.sh("echo new", "steady") == "new\n"
        assert node.pod("job")["status"]["phase"] == "Running"

        is_open.set()
        node.wait_for_pod("job", in_phase("Failed"))
        wait_for_event(node, "job", "Failed")
