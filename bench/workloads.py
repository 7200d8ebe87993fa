"""What is measured. Each workload takes a `Target` and returns one sample.

A transfer is 512 MiB, and an upload goes in frames of 32 KiB. An exec is the median of 10, each on
a new connection. A keystroke is the median, or the 99th percentile, of 1,000 bytes through `cat`.
"""

import multiprocessing
import re
import signal
import statistics
import time
from contextlib import contextmanager

from streamsrv.protocols.remotecommand import Stream
from .client import check

MiB = 1024 * 1024
BULK = 512  # MiB
WEB_PORT = 8080
_FRAME = 32 * 1024
_fork = multiprocessing.get_context("fork")


class Stopwatch:
    def __enter__(self):
        self._began = time.perf_counter()
        return self

    def __exit__(self, *_):
        self.seconds = time.perf_counter() - self._began


class Overdue(Exception):
    """The block of a `deadline` took too long."""


@contextmanager
def deadline(seconds):
    """Interrupt the block with `Overdue`, even in a blocking call. Deadlines can be nested."""

    def interrupt(*_):
        raise Overdue(f"not done within {seconds} s")

    handler, began = signal.signal(signal.SIGALRM, interrupt), time.monotonic()
    outer, _ = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        left = max(outer - (time.monotonic() - began), 0.001)
        signal.setitimer(signal.ITIMER_REAL, left if outer else 0)
        signal.signal(signal.SIGALRM, handler)


def _started(target, script):
    """A session whose shell has started, and waits for a line before it runs its script."""
    session = target.exec("sh", "-c", f"echo; read _; {script}")
    check(session.receive(Stream.STDOUT), b"\n")
    return session


def _zeros(size):
    # It waits for our EOF, since the kubelet cuts the output of a command that has exited.
    return f"dd if=/dev/zero bs=1M count={size} 2> /dev/null; cat"


def download(target):
    with _started(target, _zeros(BULK)) as session:
        with Stopwatch() as watch:
            session.send(Stream.STDIN, b"\n")
            session.discard(BULK * MiB)
        session.finish()
    return BULK / watch.seconds


def upload(target):
    # The shell stays, and keeps stdout open: the kubelet stops stdin when stdout closes.
    with _started(target, "dd of=/dev/null bs=1M iflag=fullblock; true") as session:
        frame = session.frame(Stream.STDIN, bytes(_FRAME))
        with Stopwatch() as watch:
            session.send(Stream.STDIN, b"\n")
            for _ in range(BULK * MiB // _FRAME):
                session.sock.sendall(frame)
            report = session.finish()
    check(re.findall(rb"\d+\+\d+ records in", report), [b"%d+0 records in" % BULK])
    return BULK / watch.seconds


def exec_true_once(target):
    with Stopwatch() as watch:
        session = target.exec("true")
        session.wait()
    with session:
        return watch.seconds * 1e3


def exec_true(target):
    return statistics.median(exec_true_once(target) for _ in range(10))


def idle_session(target):
    session = target.exec("cat")
    _echo(session, session.frame(Stream.STDIN, b"x"))
    return session


def _echo(session, frame):
    with Stopwatch() as watch:
        session.sock.sendall(frame)
        check(session.receive(Stream.STDOUT), b"x")
    return watch.seconds * 1e6


def _type(target, count, pause=0.0):
    times = []
    with idle_session(target) as session:
        frame = session.frame(Stream.STDIN, b"x")
        for _ in range(count):
            times.append(_echo(session, frame))
            if pause:
                time.sleep(pause)
        session.finish()
    return times


def keystroke(target):
    return statistics.median(_type(target, 1000))


def keystroke_under_load(target):
    with downloading(target):
        return statistics.quantiles(_type(target, 1000, pause=0.001), n=100)[-1]


@contextmanager
def downloading(target):
    """Another process downloads as fast as it can for as long as the block lasts."""
    running, stop = _fork.Event(), _fork.Event()

    def keep_downloading():
        with _started(target, f"while {_zeros(64).removesuffix('; cat')}; read _; do :; done") as s:
            while not stop.is_set():
                s.send(Stream.STDIN, b"\n")
                s.discard(64 * MiB)
                running.set()
            s.finish()

    with processes([keep_downloading]):
        try:
            check(running.wait(60), True)
            yield
        finally:
            stop.set()


def eight_downloads(target):
    size, together = BULK // 4, _fork.Barrier(9, timeout=120)

    def one():
        with _started(target, _zeros(size)) as session:
            together.wait()
            session.send(Stream.STDIN, b"\n")
            session.discard(size * MiB)
            together.wait()
            session.finish()

    with processes([one] * 8):
        together.wait()
        with Stopwatch() as watch:
            together.wait()
    return 8 * size / watch.seconds


def prepare_web_server(target):
    with target.exec("truncate", "-s", f"{BULK}M", "/tmp/zeros") as session:
        session.wait()


def forward_download(target):
    with target.forward(WEB_PORT) as session, Stopwatch() as watch:
        session.send(Stream.STDOUT, b"GET /zeros HTTP/1.0\r\n\r\n")
        head, _, body = session.receive(Stream.STDOUT).partition(b"\r\n\r\n")
        check(head.split()[1], b"200")
        session.discard(BULK * MiB - len(body))
    return BULK / watch.seconds


@contextmanager
def processes(functions):
    processes = [_fork.Process(target=function, daemon=True) for function in functions]
    for process in processes:
        process.start()
    yield
    for process in processes:
        process.join(120)
        check(process.exitcode, 0)
