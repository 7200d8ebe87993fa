"""Looking inside a server in this process: the work of each turn of its loop, and its budget."""

import sys
import threading
from contextlib import contextmanager

import trio

from streamsrv.wire.transport.budget import Budget


class Turns(trio.abc.Instrument):
    """The number of turns, the calls of the busiest, and the calls of all."""

    def __init__(self):
        self.number = self.most = self.total = self._calls = 0

    def count(self, frame, event, argument):
        self._calls += event in ("call", "c_call")

    def after_io_wait(self, timeout):
        self.most, self.total = max(self.most, self._calls), self.total + self._calls
        self.number, self._calls = self.number + 1, 0


@contextmanager
def counting(server, calls=True):
    """`server` is a `ClockedServer`. Counting its `calls` slows it down."""
    turns = Turns()
    server.call(
        lambda: (
            trio.lowlevel.add_instrument(turns),
            sys.setprofile(turns.count if calls else None),
        )
    )
    try:
        yield turns
    finally:
        server.advance()
        server.call(lambda: (sys.setprofile(None), trio.lowlevel.remove_instrument(turns)))


@contextmanager
def frozen(server):
    """Stop the loop, so that it finds all the input at once when it goes on."""
    stopped, go_on = threading.Event(), threading.Event()
    thread = threading.Thread(target=server.call, args=[lambda: (stopped.set(), go_on.wait())])
    thread.start()
    try:
        stopped.wait()
        yield
    finally:
        go_on.set()
        thread.join()


def watch_budgets(monkeypatch):
    """A list that gets each `Budget` that is made from now on."""
    budgets, make = [], Budget.__init__
    monkeypatch.setattr(Budget, "__init__", lambda *both: budgets.append(both[0]) or make(*both))
    return budgets
