"""A TCP relay on loopback that cuts its connections."""

import ctypes
import socket
import threading
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import yaml


class Cutter(ExitStack):
    """Relays to `port`. Each connection is reset once it has carried `allowance()` bytes.

    While `is_silent` is set, data is dropped and nothing is closed, as when a route fails.
    """

    def __init__(self, port, allowance=lambda: float("inf"), source="127.0.0.1"):
        super().__init__()
        self.cuts = 0
        self.connections = self._silent_below = 0
        self.is_silent = False
        self._target, self._source, self._allowance = ("127.0.0.1", port), (source, 0), allowance
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.port = self._listener.getsockname()[1]
        self.callback(self._listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept, daemon=True).start()

    @classmethod
    def before(cls, kubeconfig, folder, **options):
        """A relay to a kubeconfig's server. It has a `kubeconfig` that leads through it."""
        config = yaml.safe_load(kubeconfig.read_text())
        cluster = config["clusters"][0]["cluster"]
        cutter = cls(urlsplit(cluster["server"]).port, **options)
        cluster["server"] = f"https://127.0.0.1:{cutter.port}"
        cutter.kubeconfig = folder / "cutter.kubeconfig"
        cutter.kubeconfig.write_text(yaml.safe_dump(config))
        return cutter

    def silence_open_connections(self):
        self._silent_below = self.connections

    def _accept(self):
        with suppress(OSError):
            while True:
                near, number = self._listener.accept()[0], self.connections
                self.connections += 1
                threading.Thread(target=self._relay, args=(near, number), daemon=True).start()

    def _relay(self, near, number):
        with (
            near,
            suppress(OSError),
            socket.create_connection(self._target, None, self._source) as far,
        ):
            left, went_silent = self._allowance(), False

            def copy(source, sink):
                nonlocal left, went_silent
                with suppress(OSError):
                    while left > 0 and (data := source.recv(min(left, 2**18))):
                        left -= len(data)
                        went_silent |= self.is_silent or number < self._silent_below
                        if not went_silent:
                            sink.sendall(data)
                    if left > 0 and not went_silent:
                        sink.shutdown(socket.SHUT_WR)
                        return
                if not went_silent:
                    for sock in near, far:
                        with suppress(OSError):
                            _reset(sock)

            (upload := threading.Thread(target=copy, args=(near, far), daemon=True)).start()
            copy(far, near)
            upload.join()
            self.cuts += left <= 0


def _reset(sock):
    """Unlike `close`, connecting to AF_UNSPEC also wakes a thread that is blocked on the socket."""
    ctypes.CDLL(None).connect(sock.fileno(), bytes(16), 16)
