"""A socket that leads the kubelet to one runtime or another, so that they can take short turns."""

import socket
import threading
from contextlib import contextmanager, suppress

from tests.support.lab import lab
from tests.support.tools import RUNTIME_ENDPOINT


class Switch:
    """Passes each connection on to `endpoint`, in threads. `kubelet_on_switch` owns it."""

    def __init__(self):
        self._endpoint = RUNTIME_ENDPOINT
        self._open = []
        self._lock = threading.Lock()

    def turn_to(self, endpoint):
        """Cut the kubelet's connections. It makes new ones for its next calls."""
        with self._lock:
            self._endpoint = endpoint
            while self._open:
                with self._open.pop() as sock, suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)

    def serve(self, listener):
        with suppress(OSError):  # the listener was shut down
            while near := listener.accept()[0]:
                with self._lock:
                    self._open += [near, far := socket.socket(socket.AF_UNIX)]
                    far.connect(self._endpoint.removeprefix("unix://"))
                    for source, sink in (near, far), (far, near):
                        _start(_copy, source.dup(), sink.dup())


def _copy(source, sink):
    with source, sink, suppress(OSError):
        while data := source.recv(2**16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def _start(function, *args):
    threading.Thread(target=function, args=args, daemon=True).start()


@contextmanager
def kubelet_on_switch(path):
    switch = Switch()
    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        _start(switch.serve, listener)
        try:
            lab("cri", f"unix://{path}")
            yield switch
        finally:
            lab("cri", RUNTIME_ENDPOINT)
            listener.shutdown(socket.SHUT_RDWR)
            switch.turn_to(RUNTIME_ENDPOINT)
