"""Telling systemd how the server is, by the protocol of sd_notify(3)."""

import os
import socket
import time
from contextlib import suppress

import trio


class ServiceManager:
    """The socket that `NOTIFY_SOCKET` names. Without that variable, every method does nothing.

    The `serve` process owns it, and must close it. Constructing it removes systemd's variables from
    the environment, because runc would take them for its own.
    """

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        self._watchdog = int(os.environ.pop("WATCHDOG_USEC", 0)) / 1e6
        own_pid = str(os.getpid())
        if os.environ.pop("WATCHDOG_PID", own_pid) != own_pid:
            self._watchdog = 0
        # The socket is opened now, so that a lack of descriptors cannot trip the watchdog.
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)

    def close(self) -> None:
        self._socket.close()

    def ready(self, status: str) -> None:
        self._send("READY=1", f"STATUS={' '.join(status.split())}")

    def reloading(self) -> None:
        self._send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    async def keep_watchdog_fed(self) -> None:
        while self._watchdog:
            self._send("WATCHDOG=1")
            await trio.sleep(self._watchdog / 4)

    def _send(self, *assignments: str) -> None:
        if self._address:
            with suppress(OSError):
                self._socket.sendto("\n".join(assignments).encode(errors="replace"), self._address)
