import errno
import random
import re
import signal
import socket
import socketserver
import threading
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import trio
import yaml

from streamsrv.client.forward.trunks import MAX_TRUNKS
from streamsrv.common.tasks import background
from tests.support.kubectl import Kubectl
from tests.support.tools import LAB, ROOT
from tests.support.waiting import wait_until
from .gateway import listen
from .support import PODS, REPEATS, TRANSPORTS, Cli, forwarding, leaking_no_socket


class Service(socketserver.StreamRequestHandler):
    """The pod's side. Pods of the local runtime share the test's loopback."""

    def handle(self):
        with suppress(OSError):
            match self.rfile.readline():
                case b"ping\n":
                    self.wfile.write(b"pong")
                case b"echo\n":
                    self.wfile.write(self.rfile.read())
                case b"flood\n":
                    while True:
                        self.wfile.write(bytes(65536))


@pytest.fixture
def service():
    """Bound, and not yet listening."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Service, False) as server:

        def start():
            server.socket.listen(128)
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            started.append(True)
            return server.port

        started = []
        server.server_bind()
        server.daemon_threads, server.start, server.port = True, start, server.server_address[1]
        yield server
        if started:
            server.shutdown()


def forward(cli, pod, port, *flags):
    process = cli.start("port-forward", *flags, pod, f":{port}")
    line = process.stdout.readline().decode()
    found = re.fullmatch(rf"Forwarding from 127\.0\.0\.1:(\d+) -> {port}\n", line)
    assert found, process.stderr.read()
    process.port = int(found[1])
    return process


def connect(process, request):
    connection = socket.create_connection(("127.0.0.1", process.port), timeout=30)
    connection.sendall(request)
    return connection


def ask(process, request):
    """Send `request` and half-close. Return the response, which is empty after a reset."""
    try:
        with connect(process, request) as connection:
            connection.shutdown(socket.SHUT_WR)
            return connection.makefile("rb").read()
    except OSError as error:
        # A reset that arrives before `shutdown` makes that call fail with ENOTCONN.
        if error.errno not in (errno.ECONNRESET, errno.ENOTCONN):
            raise
        return b""


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_many_connections_carry_every_byte_past_a_half_close(cli, service, transport):
    process = forward(cli, "pod/sleeper", service.start(), "--transport", transport)
    bodies = [random.Random(n).randbytes(300_000) for n in range(2 * MAX_TRUNKS)]
    connections = [connect(process, b"echo\n") for _ in bodies]

    def echo(connection, body):
        with connection:
            connection.sendall(body)
            connection.shutdown(socket.SHUT_WR)
            return connection.makefile("rb").read()

    with ThreadPoolExecutor(len(bodies)) as pool:
        assert list(pool.map(echo, connections, bodies)) == bodies
    process.send_signal(signal.SIGINT)
    assert (process.wait(30), process.stderr.read()) == (0, b"")
    assert b"Handling connection for %d\n" % process.port in process.stdout.read()


async def test_short_connections_are_all_answered_and_leave_no_socket(server):
    async def answer_at_eof(stream):
        await stream.send_all(b"".join([data async for data in stream]))

    async def check(address, body):
        async with await trio.open_tcp_stream(*address) as stream:
            await stream.send_all(body)
            await stream.send_eof()
            assert b"".join([data async for data in stream]) == body

    failures, at_once = [], MAX_TRUNKS + 4
    with leaking_no_socket():
        async with background() as pod:
            port = await listen(pod, answer_at_eof)
            async with forwarding(server, port, failures.append) as address:
                for first in range(0, REPEATS, at_once):
                    async with trio.open_nursery() as nursery:
                        for number in range(first, first + at_once):
                            nursery.start_soon(check, address, b"%d" % number)
    assert failures == []


def test_the_older_websocket_form(cli, service):
    assert ask(forward(cli, "sleeper", service.start(), "--protocol=v4"), b"ping\n") == b"pong"


def test_a_stalled_or_aborted_download_holds_up_no_other(cli, service):
    process = forward(cli, "sleeper", service.start())
    with connect(process, b"flood\n") as stalled:
        stalled.recv(1)
        for _ in range(REPEATS):
            assert ask(process, b"ping\n") == b"pong"
    assert ask(process, b"ping\n") == b"pong"


def test_it_outlives_a_failed_connection_and_a_lost_server(serve, service, tmp_path):
    server = serve("--pods", PODS, "--forward-errors=report", folder=tmp_path)
    with Cli(server.kubeconfig) as cli:
        process = forward(cli, "sleeper", service.port)
        process.stdout.close()
        assert ask(process, b"ping\n") == b""
        assert b"refused" in process.stderr.readline()
        service.start()
        with connect(process, b"flood\n") as download:
            download.recv(1)
            server.stop()
            with pytest.raises(ConnectionResetError):
                while download.recv(1 << 20):
                    pass
        assert ask(process, b"ping\n") == b""
        serve("--pods", PODS, f"--listen=127.0.0.1:{server.port}", folder=tmp_path)
        assert ask(process, b"ping\n") == b"pong"


def test_a_port_that_is_taken(cli, service):
    assert "Address already in use" in cli.error("port-forward", "sleeper", service.start())


@pytest.mark.lab
@pytest.mark.parametrize("flag", ["--transport=websocket", "--transport=spdy", "--protocol=v4"])
def test_a_real_cluster(lab_cli, flag):
    process = lab_cli.start("port-forward", flag, "--address=127.0.0.1", "web", ":1", ":8080")
    process.port, web = (int(re.search(rb":(\d+)", process.stdout.readline())[1]) for _ in "12")
    for _ in range(2):
        assert ask(process, b"") == b""
        assert b"port 1 failed" in process.stderr.readline()
        with urllib.request.urlopen(f"http://127.0.0.1:{web}", timeout=30) as page:
            assert page.read() == b"hello\n"


@pytest.fixture
def deployment():
    """The lab's `web` pod as a deployment with a service; it serves its own name."""
    name, kubectl = f"web-{uuid.uuid4().hex[:8]}", Kubectl(LAB / "admin.kubeconfig")
    documents = yaml.safe_load_all((ROOT / "tests/lab/pods.yaml").read_text())
    (pod,) = (document for document in documents if document["metadata"]["name"] == "web")
    pod["spec"]["containers"][0] |= {
        "command": ["sh", "-c", "hostname > /tmp/index.html; exec httpd -f -p 8080 -h /tmp"],
        "ports": [{"name": "http", "containerPort": 8080}],
    }
    selector = {"matchExpressions": [{"key": "app", "operator": "In", "values": [name]}]}
    template = {"metadata": {"labels": {"app": name}}, "spec": pod["spec"]}
    objects = [
        {"apiVersion": "apps/v1", "kind": "Deployment"}
        | {"spec": {"selector": selector, "template": template}},
        {"apiVersion": "v1", "kind": "Service"}
        | {"spec": {"selector": {"app": name}, "ports": [{"port": 80, "targetPort": "http"}]}},
    ]
    manifest = yaml.safe_dump_all(o | {"metadata": {"name": name}} for o in objects).encode()
    kubectl.output("create", "-f-", input=manifest)
    try:
        kubectl.output("rollout", "status", f"deploy/{name}")
        yield name, kubectl
    finally:
        kubectl.output("delete", "--wait=false", "-f-", input=manifest)


@pytest.mark.lab
def test_a_service_is_followed_to_its_next_pod(lab_cli, deployment):
    name, kubectl = deployment
    first = lab_cli.output("exec", f"deploy/{name}", "--", "hostname").strip()
    process = lab_cli.start("port-forward", f"svc/{name}", ":80")
    process.port = int(re.search(rb":(\d+) -> 8080", process.stdout.readline())[1])

    def serving_pod():
        return ask(process, b"GET / HTTP/1.0\r\n\r\n").decode().partition("\r\n\r\n")[2].strip()

    assert wait_until(serving_pod) == first
    kubectl.output("delete", "pod", first)
    assert wait_until(serving_pod, 60) != first
