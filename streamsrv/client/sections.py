"""Reading the output of a script that ends each section of it with a marker."""

from os import fsdecode

import trio

from streamsrv.common.errors import StreamError
from streamsrv.common.limits import MiB

_MAX_TEXT = 512 * MiB  # a listing of a few million files


class Sections:
    """Splits a stream, which it borrows, at its markers. Raises `EOFError` if one is missing."""

    def __init__(self, stream: trio.abc.ReceiveStream, marker: bytes) -> None:
        self._unread = b""
        self._stream = stream
        self._marker = marker

    async def receive_some(self, most: int | None = None) -> bytes:
        """More of the current section. It is empty once at the end, and then the next begins."""
        while (size := self._unread.find(self._marker)) < 0 and not (size := self._surely_data()):
            if not (more := await self._stream.receive_some()):
                raise EOFError
            self._unread += more
        size = min(size, most or size)
        data, self._unread = self._unread[:size], self._unread[size or len(self._marker) :]
        return data

    def _surely_data(self) -> int:
        """How much of what is unread comes before anything that may be a marker's start."""
        unread, start = self._unread, max(0, len(self._unread) - len(self._marker))
        while (start := unread.find(self._marker[0], start)) >= 0:
            if self._marker.startswith(unread[start:]):
                return start
            start += 1
        return len(unread)

    async def next_text(self) -> str:
        text = bytearray()
        while data := await self.receive_some():
            text += data
            if len(text) > _MAX_TEXT:
                raise StreamError(f"the container's answer is over {_MAX_TEXT // MiB} MiB")
        return fsdecode(bytes(text))
