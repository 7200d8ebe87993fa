"""Looking at pods from outside: their processes and their network namespaces."""

import ctypes
import math
import os
import re
import secrets
import select
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tests.support.waiting import wait_until

TIMEOUT = 60  # for what should happen at once; it only keeps a failing test from hanging


def _processes(matches):
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if matches(folder):
                yield folder


def pids_with(text):
    """The shells that have `text` in their command line."""

    def matches(folder):
        argv = (folder / "cmdline").read_bytes()
        return argv.startswith(b"sh\0") and text.encode() in argv

    return [int(folder.name) for folder in _processes(matches)]


class Sleep:
    """A `sleep` command, told from all others by its duration."""

    def __init__(self):
        self._seconds = 10**8 + secrets.randbelow(10**9)

    def __str__(self):
        return f"sleep {self._seconds}"

    @property
    def pid(self):
        argv = b"sleep\0%d\0" % self._seconds
        found = _processes(lambda folder: (folder / "cmdline").read_bytes() == argv)
        return next((int(folder.name) for folder in found), None)

    def wait_started(self):
        return wait_until(lambda: self.pid, what=f"{self} to start")

    def wait_ended(self, timeout=30):
        wait_until(lambda: not self.pid, timeout, what=f"{self} to end")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if pid := self.pid:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


class SandboxedSleep(Sleep):
    """One in any of the gVisor containers that `sandboxes()` gives. Its pid is not the host's."""

    def __init__(self, sandboxes):
        super().__init__()
        self._sandboxes = sandboxes

    def _find(self):
        pairs = ((box, process) for box in self._sandboxes() for process in box.processes())
        return next(((box, p.pid) for box, p in pairs if p.argv == str(self).split()), None)

    @property
    def pid(self):
        return (found := self._find()) and found[1]

    def __exit__(self, *_):
        if found := self._find():
            found[0].kill(found[1])


def signal_masks(status):
    """The blocked and ignored signals in /proc/PID/status, but for the C library's own two."""
    masks = re.findall(r"Sig(?:Blk|Ign):\s+(\w+)", status)
    return [int(mask, 16) & ~(0b11 << 31) for mask in masks]


def init_of(pid_namespace):
    def is_init(folder):
        inside = os.readlink(folder / "ns/pid") == pid_namespace
        return inside and f"NSpid:\t{folder.name}\t1\n" in (folder / "status").read_text()

    return int(next(_processes(is_init)).name)


def socket_in(network, family):
    """`network` is what /proc/self/ns/net links to in there."""
    if network == os.readlink("/proc/self/ns/net"):
        return socket.socket(family)

    def make():
        members = _processes(lambda folder: os.readlink(folder / "ns/net") == network)
        oldest = min(members, key=lambda folder: int(folder.name))
        with (oldest / "ns/net").open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        return socket.socket(family)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(make).result()


def read(pipe, size, until=None):
    """Up to `size` bytes: fewer only at EOF, or once they end with `until`. Never hangs."""
    data = bytearray()
    while len(data) < size and not (until and data.endswith(until)):
        assert select.select([pipe], [], [], TIMEOUT)[0], f"nothing came after {data[-200:]}"
        if not (piece := os.read(pipe.fileno(), 1 if until else min(size - len(data), 2**20))):
            break
        data += piece
    return bytes(data)


def read_line(pipe):
    return read(pipe, 65536, until=b"\n")


def read_all(pipe):
    return read(pipe, 2**40)


def finish(process):
    """The exit code, the rest of stdout, and stderr. Stdin stays as it is."""
    output, errors = read_all(process.stdout), read_all(process.stderr)
    return process.wait(TIMEOUT), output, errors


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().split()[3])


def bytes_written_by(pid):
    return int(Path(f"/proc/{pid}/io").read_text().split()[3])


def bytes_read_by(pid):
    return int(Path(f"/proc/{pid}/io").read_text().split()[1])


def wait_until_still(measure, tolerance=4096):
    """Return a growing number once it has all but stopped for half a second."""
    deadline, before = time.monotonic() + TIMEOUT, -math.inf
    while (now := measure()) - before > tolerance:
        assert time.monotonic() < deadline, f"still growing at {now}"
        before = now
        time.sleep(0.5)
    return now
