"""The TCP socket at either end of a forwarded connection: the local program's, or the pod's."""

import errno
import os
from contextlib import suppress

import trio

from streamsrv.common.tasks import STREAM_GONE
from .sockets import SocketLink, reset_on_close

_DELIVERY_TIMEOUT = 1
_DELIVERY_POLL_INTERVAL = 0.01


class ForwardedEnd:
    """Sends on a socket in such a way that neither its peer nor we can take a cut for an end.

    Until `send_eof`, closing the socket resets it, even if the kernel closes it because this
    process was killed. The caller owns `stream`, and receives from it directly. A stream that is
    no socket, as a runtime of the library's user may give, cannot be reset.
    """

    def __init__(self, stream: trio.abc.HalfCloseableStream) -> None:
        self.stream = stream
        self.sent_eof = False
        self.send_failed = False
        self._send_met_reset = False
        self._reset_on_close(True)

    async def send_all(self, data: bytes | bytearray) -> None:
        try:
            await self.stream.send_all(data)
        except STREAM_GONE as error:
            self.send_failed = True
            self._send_met_reset |= isinstance(error.__cause__, ConnectionResetError)
            raise

    async def send_eof(self) -> None:
        with suppress(*STREAM_GONE):  # a receive reports that
            await self.stream.send_eof()
        self._reset_on_close(False)
        self.sent_eof = True

    def check_eof(self) -> None:
        """Call it when a receive gives EOF. Raises `BrokenResourceError` if that was a reset.

        The kernel reports a reset only once. If a send was told, a receive just gets EOF.
        """
        if self._send_met_reset:
            raise trio.BrokenResourceError(os.strerror(errno.ECONNRESET))

    async def wait_delivered(self) -> None:
        """Give the send queue a moment to drain, since a reset discards it.

        This polls, because the kernel has no event for the acknowledgement of the last byte.
        """
        if isinstance(self.stream, SocketLink) and not self.send_failed:
            with trio.move_on_after(_DELIVERY_TIMEOUT):
                while self.stream.has_undelivered():
                    await trio.sleep(_DELIVERY_POLL_INTERVAL)

    def _reset_on_close(self, on: bool) -> None:
        if isinstance(self.stream, SocketLink | trio.SocketStream):
            reset_on_close(self.stream.socket, on)
