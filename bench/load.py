"""Load that other tenants put on a server, and the process that each load runs in.

A generator takes a `Target` and a `Tally`, and runs until it is killed.
"""

import ctypes
import fcntl
import multiprocessing
import selectors
import signal
import socket
import ssl
import struct
import termios
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace

from tests.support.waiting import wait_until
from . import machine
from .client import Truncated, check

THROTTLED_EXECS = 100
STALLED_CLIENTS = 300
LOG_READERS = 50
# Of the machine's memory. Linux starts to ration TCP buffers, for every program, at about 6%.
SOCKET_SHARE = 0.025
LONGEST = 120  # seconds until a generator ends itself, even if the benchmark has been killed
WOULD_BLOCK = (ssl.SSLWantReadError, ssl.SSLWantWriteError)

_fork = multiprocessing.get_context("fork")


class Tally(ctypes.Structure):
    """What a generator has done so far, in memory that it shares with the benchmark."""

    _fields_ = (
        ("started", ctypes.c_bool),  # the load is on, so measuring can begin
        ("connections", ctypes.c_int64),
        ("done", ctypes.c_int64),  # in the generator's own unit: frames, bytes, handshakes
    )


@contextmanager
def running(generator, target):
    """Keep a generator's load on for the length of the block, and yield its tally."""
    tally = _fork.RawValue(Tally)

    def run():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(LONGEST)
        generator(target, tally)

    def check_alive():
        if not process.is_alive():
            raise Truncated(f"the load ended early, with exit code {process.exitcode}")

    process = _fork.Process(target=run, daemon=True)
    process.start()
    try:
        wait_until(lambda: tally.started or check_alive(), LONGEST, "the load to start")
        yield tally
        check_alive()
    finally:
        process.kill()
        process.join()


def reset_on_close(sock):
    """Discard unsent data at the close, so that the load ends with its generator."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    return sock


def throttled_execs(target, tally):
    """Ask for many execs at once. `done` counts those that have ended, well or not."""
    accepted, lock = threading.Barrier(THROTTLED_EXECS + 1, timeout=30), threading.Lock()

    def one():
        with target.exec("true") as session:
            accepted.wait()
            with suppress(Truncated, OSError):
                session.wait()
        with lock:
            tally.done += 1

    for _ in range(THROTTLED_EXECS):
        threading.Thread(target=one, daemon=True).start()
    accepted.wait()
    tally.started = True
    signal.pause()


def stalled_clients(target, tally):
    """Run `cat /dev/zero` many times, over each transport in turn, and read none of its output.

    It stops early if the kernel's TCP buffers reach `SOCKET_SHARE`, as they do under the kubelet.
    """

    def has_output(session):
        return struct.unpack("i", fcntl.ioctl(session.sock, termios.FIONREAD, bytes(4)))[0] > 1024

    sessions = []
    most = SOCKET_SHARE * machine.installed_mib()
    while len(sessions) < STALLED_CLIENTS and machine.socket_mib() < most:
        transport = "websocket" if len(sessions) % 2 else "spdy"
        sessions.append(replace(target, transport=transport).exec("cat", "/dev/zero"))
    wait_until(lambda: all(map(has_output, sessions)), 15, "output for every client")
    tally.connections = len(sessions)
    tally.started = True
    signal.pause()


def log_path(target):
    return f"/containerLogs/default/{target.pod}/main?timestamps=true"


def log_readers(target, tally):
    """Many clients read the pod's log, and start again at its end. `done` counts bytes."""
    request = f"GET {log_path(target)} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n\r\n"
    selector, unanswered = selectors.DefaultSelector(), set()

    def ask(sock):
        sock.sendall(request.encode())
        sock.setblocking(False)
        selector.register(sock, selectors.EVENT_READ)
        unanswered.add(sock)

    for sock in [target.connect() for _ in range(LOG_READERS)]:
        ask(sock)
    tally.started = True
    while True:
        for (sock, *_), _ in selector.select():
            with suppress(*WOULD_BLOCK):
                data = sock.recv(64 * 1024)
                tally.done += len(data)
                if sock in unanswered:
                    check(data[:12], b"HTTP/1.1 200")
                    unanswered.remove(sock)
                    tally.connections += 1
                elif not data:
                    selector.unregister(sock)
                    sock.close()
                    ask(target.connect())
