"""The real k9s, on a terminal, and the real stern."""

import os
import secrets
import socket
import subprocess
from contextlib import suppress

from tests.support.terminal import Terminal
from tests.support.tools import TOOLS, need
from tests.support.waiting import wait_until
from . import host
from .targets import MAIN, ONCE, on
from .tcp import receive


@on(MAIN, ONCE)
def test_k9s_lists_pods_and_opens_logs_a_shell_and_a_forward(target, tmp_path):
    tag = secrets.token_hex(4)
    ports = [{"containerPort": (port := free_port())}]
    script = f"echo logged{tag}; exec busybox nc -ll -p {port} -e echo answered"
    pod = target.start_pod(script, ports=ports, labels={"tag": tag})
    (tmp_path / "config.yaml").write_text("k9s: {skipLatestRevCheck: true}")  # it would go online
    env = {"HOME": str(tmp_path), "K9S_CONFIG_DIR": str(tmp_path), "K9S_LOGS_DIR": str(tmp_path)}
    env |= {"TERM": "xterm", "PATH": f"{TOOLS}/bin:{os.defpath}"}
    argv = [need("k9s"), f"--kubeconfig={target.kubeconfig}", "--splashless", f"-cpods tag={tag}"]
    k9s = target.enter_context(Terminal(argv, rows=50, columns=200, env=env))
    target.callback(k9s.kill)
    k9s.expect(pod.encode())

    k9s.type(b"s")
    k9s.expect(b"<<K9s-Shell>>")
    k9s.type(b"echo shell$((6 * 7)); exit\r")
    k9s.expect(b"shell42")
    k9s.expect(pod.encode())

    k9s.type(b"F")
    k9s.expect(b"<PortForward>")
    local = free_port()
    k9s.type(b"\t\x15%d\t\t\r" % local)
    assert wait_until(lambda: not k9s.shows(b"never", 0.1) and ask(local)) == b"answered\n"

    k9s.type(b"l")
    k9s.expect(f"logged{tag}".encode())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def ask(port):
    with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port), 30) as client:
        return receive(client)


@on(MAIN, ONCE)
def test_stern_follows_a_pod(target):
    pod = target.start_pod("while echo tick $((n += 1)); do sleep 0.2; done")
    argv = [need("stern"), f"--kubeconfig={target.kubeconfig}", "--color=never", pod]
    stern = target.enter_context(subprocess.Popen(argv, stdout=subprocess.PIPE))
    target.callback(stern.kill)
    for number in range(1, 20):
        assert host.read_line(stern.stdout) == f"{pod} main tick {number}\n".encode()
