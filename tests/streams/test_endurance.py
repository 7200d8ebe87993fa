"""Sessions that wait or stall: they last as long as they should, and cost little meanwhile."""

import ctypes
import select
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from tests.support.waiting import wait_until
from . import host, spdy
from .targets import EVERY, GVISOR, ONCE, TRANSPORTS, on, scaled
from .wire import V4, V5, WebSocket, command_path

MiB = 2**20


@contextmanager
def proxy_with_idle_timeout(port, idle):
    """A port that leads to `port`, and drops a link that the server leaves silent for `idle`."""

    def forward(client):
        with client, socket.create_connection(("127.0.0.1", port)) as server:
            deadline = time.monotonic() + idle
            while (left := deadline - time.monotonic()) > 0:
                for sock in select.select([client, server], [], [], left)[0]:
                    if not (data := sock.recv(65536)):
                        return
                    (client if sock is server else server).sendall(data)
                    deadline = time.monotonic() + idle if sock is server else deadline

    def serve():
        with suppress(OSError):
            while True:
                threads.submit(forward, listener.accept()[0])

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(8) as threads:
        threads.submit(serve)
        try:
            yield listener.getsockname()[1]
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def test_pings_keep_a_quiet_link_up(target):
    script = f"sleep {scaled(12, 90)}; echo ok"
    with proxy_with_idle_timeout(target.server.port, idle=scaled(9, 20)) as port:
        exec_ = [f"--server=https://127.0.0.1:{port}", "exec", "sleeper", "--", "sh", "-c", script]
        processes = [target.kubectl_over(flavour).start(*exec_) for flavour in TRANSPORTS]
        # Unlike kubectl, this client sends no pings of its own for the server to answer.
        silent = WebSocket(target, command_path("sh", "-c", script), V4)
        assert silent.read_to_end()[1] == b"ok\n"
        assert [kind for kind, _ in silent.controls].count("PING") >= 2
        assert [host.finish(process) for process in processes] == [(0, b"ok\n", b"")] * 2


@pytest.mark.slow
@on({"process", "under-kubelet"}, ONCE)
@pytest.mark.sampled
@pytest.mark.full_size
def test_a_command_may_leave_its_input_waiting_for_over_a_minute(target):
    def run(kubectl):
        command = ["exec", "-i", "sleeper", "--", "sh", "-c", "sleep 70; wc -c"]
        return kubectl.output(*command, input=bytes(10**6), timeout=150)

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(run, map(target.kubectl_over, TRANSPORTS))) == ["1000000\n"] * 2


def drop_incoming_packets(sock):
    """Drop every packet that arrives, as a host does that has lost its power."""
    drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))  # BPF: return 0
    so_attach_filter = 26
    program = struct.pack("HP", 1, ctypes.addressof(drop_all))
    sock.setsockopt(socket.SOL_SOCKET, so_attach_filter, program)


@pytest.mark.slow
def test_a_dead_peer_is_found_and_one_that_only_reads_nothing_is_kept(target):
    jobs = [target.sleep() for _ in range(4)]
    paths = [command_path("sh", "-c", f"{job}; true", streams="stdout") for job in jobs]
    over_spdy = spdy.Spdy(spdy.upgrade(target, paths[0], V4))
    over_spdy.open("error")
    over_spdy.open("stdout")
    over_websocket = WebSocket(target, paths[1], V5)
    over_http2 = WebSocket(target, paths[2], V5, over="http2")
    WebSocket(target, command_path("sh", "-c", f"yes & {jobs[3]}"), V5)
    for job in jobs:
        job.wait_started()
    for link in (over_spdy.link, over_websocket.link, over_http2.link):
        drop_incoming_packets(link.socket)
    for job in jobs[:3]:
        job.wait_ended(100)
    assert jobs[3].pid


@on(EVERY - {"crun"} - GVISOR)
@pytest.mark.sampled
def test_output_that_nobody_reads_costs_nothing_and_holds_up_nothing(target):
    pod, kill = target.mortal_pod()
    memory, job = target.server.memory, target.sleep()
    process = target.start(f"{job} & exec yes $(printf %01023d 0)", pod)
    writer = host.parent_of(job.wait_started())
    wait_until(lambda: host.bytes_written_by(writer) > 65536)
    host.wait_until_still(lambda: host.bytes_written_by(writer))
    time.sleep(scaled(0, 30))
    assert target.server.memory - memory < 32 * MiB
    assert target.kubectl.sh("echo hi", pod) == "hi\n"
    kill()
    job.wait_ended()
    wait_until(lambda: target.status(pod).get("phase") != "Running")
    assert host.finish(process)[0] != 0
