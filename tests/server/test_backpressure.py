"""A reader that stalls stops the source, and one that then leaves takes its tasks along."""

from contextlib import contextmanager

import pytest

from streamsrv.common import limits
from tests.support.server import ServerProcess
from tests.support.waiting import wait_until
from .observing import settled
from .wire import Http2, connect, exec_path, head

LOG_SIZE = 64 * limits.MiB
LOGS = "/containerLogs/default/sleeper/main"


@pytest.fixture(scope="module")
def server(tmp_path_factory, pods):
    """Its pod has a long log."""
    with ServerProcess(tmp_path_factory.mktemp("long-log"), f"--pods={pods}") as server:
        wait_until(lambda: server.request(LOGS).body)
        (log,) = server.state.glob("logs/**/*.log")
        record = b"2025-01-01T00:00:00Z stdout F " + b"x" * 16383 + b"\n"
        with log.open("ab") as file:
            file.write(record * (LOG_SIZE // 16384))
        yield server
        log.write_bytes(b"")


@contextmanager
def stalled_http1(server):
    with connect(server) as sock:
        sock.sendall(head(LOGS))
        yield


@contextmanager
def shut_window(server, tunnel=False):
    with Http2(server) as client:
        stream = client.tunnel(exec_path("yes")) if tunnel else client.request(LOGS)
        client.stalled.add(stream)
        client.until(lambda: len(client.bodies[stream]) == 65535)
        assert client.response(client.request("/healthz")) == (200, b"ok")
        yield


def shut_tunnel_window(server):
    return shut_window(server, tunnel=True)


@contextmanager
def open_window_on_a_stalled_socket(server):
    with Http2(server) as client:
        client.h2.increment_flow_control_window(2**30, client.request(LOGS))
        client.flush()
        yield


@pytest.mark.parametrize(
    "stall", [stalled_http1, shut_window, shut_tunnel_window, open_window_on_a_stalled_socket]
)
@pytest.mark.sampled
def test_a_stalled_reader_stops_the_source(server, stall):
    def sent():
        return server.metric("streamsrv_bytes_total")

    tasks, before = settled(lambda: server.metric("streamsrv_tasks")), sent()
    with stall(server):
        wait_until(lambda: sent() > before)
        assert settled(sent) - before < LOG_SIZE / 4
        assert server.metric("streamsrv_active_sessions") == 1
    wait_until(lambda: server.metric("streamsrv_tasks") <= tasks)
    assert server.metric("streamsrv_active_sessions") == 0
