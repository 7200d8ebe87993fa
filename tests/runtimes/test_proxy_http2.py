"""HTTP/2 on both sides of `--cri-listen`: many calls at once, and peers that take their leave."""

import queue
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc
import h2.config
import h2.connection
import h2.events
import pytest
from hyperframe.frame import GoAwayFrame

from streamsrv.protocols import grpc as wire
from streamsrv.server.runtime.cri import api_pb2 as api
from tests.support.server import ServerProcess
from tests.support.waiting import wait_until
from .test_proxy import Upstream, failure, flags

ECHO = "/future.v9.Service/echo"
EXEC = "/runtime.v1.RuntimeService/Exec"


class RoomyUpstream(Upstream):
    """A runtime with a thread for each of many calls."""

    def __init__(self, path):
        self._server = grpc.server(ThreadPoolExecutor(400), [self])
        self._server.add_insecure_port(f"unix:{path}")
        self._server.start()

    def stop_gracefully(self):
        return self._server.stop(60)

    def complain(self, requests, context):
        context.abort(grpc.StatusCode.UNKNOWN, "x" * 100_000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proxy")
    with ServerProcess(folder, *flags(folder)):
        yield folder


@pytest.fixture
def channel(folder):
    with grpc.insecure_channel(f"unix:{folder}/s.sock", [("grpc.max_metadata_size", 2**20)]) as it:
        yield it


class Peer:
    """One end of an HTTP/2 connection, which can send a GOAWAY and carry on."""

    def __init__(self, sock, client):
        sock.settimeout(30)
        self.socket, self.events = sock, []
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(client_side=client))
        self.h2.initiate_connection()

    def go_away(self, last_stream):
        self.socket.sendall(self.h2.data_to_send() + GoAwayFrame(0, last_stream).serialize())

    def wait_for(self, kind):
        while not (found := [event for event in self.events if isinstance(event, kind)]):
            self.socket.sendall(self.h2.data_to_send())
            data = self.socket.recv(65536)
            assert data, self.events
            self.events += self.h2.receive_data(data)
        return found[0]


@contextmanager
def open_echo(channel):
    requests = queue.Queue()
    try:
        yield requests, channel.stream_stream(ECHO)(iter(requests.get, None), timeout=60)
    finally:
        requests.put(None)


def test_300_calls_are_open_at_once_on_one_connection(folder):
    with RoomyUpstream(folder / "up.sock"), socket.socket(socket.AF_UNIX) as sock:
        sock.connect(f"{folder}/s.sock")
        kubelet = Peer(sock, client=True)
        kubelet.wait_for(h2.events.RemoteSettingsChanged)
        for stream in range(1, 600, 2):
            kubelet.h2.send_headers(stream, wire.request_headers(ECHO, 60))
        for _ in range(300):
            kubelet.events.remove(answer := kubelet.wait_for(h2.events.ResponseReceived))
            assert b"grpc-status" not in dict(answer.headers)


def test_a_long_error_message_passes(folder, channel):
    with RoomyUpstream(folder / "up.sock"):
        answers = channel.stream_stream("/future.v9.Service/complain")(iter([]), timeout=60)
        assert failure(answers) == (grpc.StatusCode.UNKNOWN, "x" * 100_000)


def test_a_call_finishes_while_the_runtime_stops_gracefully(folder, channel):
    with RoomyUpstream(folder / "up.sock") as runtime, open_echo(channel) as (requests, answers):
        requests.put(b"before")
        assert next(answers) == b"before"
        stopped = runtime.stop_gracefully()
        wait_until(lambda: not (folder / "up.sock").exists())
        for word in b"after", b"and again":
            requests.put(word)
            assert next(answers) == word
        requests.put(None)
        assert list(answers) == []
        assert stopped.wait(30)


@contextmanager
def both_ends(folder):
    """A kubelet and a runtime that see every frame. The kubelet has a call open, on stream 1."""
    path = folder / "up.sock"
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(str(path), family=socket.AF_UNIX))
        stack.callback(path.unlink)
        (sock := stack.enter_context(socket.socket(socket.AF_UNIX))).connect(f"{folder}/s.sock")
        (kubelet := Peer(sock, client=True)).h2.send_headers(1, wire.request_headers(ECHO, 60))
        sock.sendall(kubelet.h2.data_to_send())
        listener.settimeout(30)
        for _ in range(20):  # the worker's own calls come here too
            with listener.accept()[0] as accepted:
                runtime = Peer(accepted, client=False)
                if (b":path", ECHO.encode()) in runtime.wait_for(h2.events.RequestReceived).headers:
                    yield kubelet, runtime
                    return


def test_the_kubelet_learns_which_calls_the_runtime_will_ignore(folder):
    with both_ends(folder) as (kubelet, runtime):
        runtime.go_away(0)
        assert kubelet.wait_for(h2.events.ConnectionTerminated).last_stream_id == 0


def test_the_runtime_sees_nothing_of_a_call_that_the_relay_answers(folder):
    """h2 at both ends also checks that their HPACK tables and windows stay in step."""
    with both_ends(folder) as (kubelet, runtime):
        label = (b"x-label", b"in the kubelet's table")
        kubelet.h2.send_headers(3, [*wire.request_headers(EXEC, 60), label])
        request = wire.encode_message(api.ExecRequest(cmd=["x" * 10**5]).SerializeToString())
        for start in range(0, len(request), 10_000):  # more than a window holds
            while kubelet.h2.local_flow_control_window(3) < 10_100:
                kubelet.events.remove(kubelet.wait_for(h2.events.WindowUpdated))
            kubelet.h2.send_data(3, request[start : start + 10_000], pad_length=9)
        kubelet.h2.end_stream(3)
        refusal = kubelet.wait_for(h2.events.ResponseReceived)
        assert wire.parse_status(refusal.headers)[0] == wire.Code.INVALID_ARGUMENT
        kubelet.h2.ping(b"its own.")
        kubelet.h2.send_headers(5, [*wire.request_headers(ECHO, 60), label], end_stream=True)
        kubelet.wait_for(h2.events.PingAckReceived)
        runtime.events.clear()
        assert label in runtime.wait_for(h2.events.RequestReceived).headers
        assert {event.stream_id for event in runtime.events if hasattr(event, "stream_id")} == {5}
        assert h2.events.PingReceived not in map(type, runtime.events)


def test_a_call_finishes_after_the_kubelet_sent_goaway(folder):
    with Upstream(folder / "up.sock"), socket.socket(socket.AF_UNIX) as sock:
        sock.connect(f"{folder}/s.sock")
        kubelet = Peer(sock, client=True)
        kubelet.h2.send_headers(1, wire.request_headers(ECHO, 60))
        kubelet.wait_for(h2.events.ResponseReceived)
        kubelet.go_away(0)
        kubelet.h2.send_data(1, message := wire.encode_message(b"late"), end_stream=True)
        assert kubelet.wait_for(h2.events.DataReceived).data == message
        assert (b"grpc-status", b"0") in kubelet.wait_for(h2.events.TrailersReceived).headers
