"""The archive of `cp --retries`, fetched over as many connections as it takes."""

from collections.abc import Sequence

import trio

from streamsrv.common.errors import StreamError
from streamsrv.wire.remote.conversation import OutputHead
from .podfiles import PodFiles
from .recheck import new_md5


class ResumedTar(trio.abc.ReceiveStream):
    """The output of one tar command. Its `Download` runs `run` in a task, and reads it meanwhile.

    After a cut, tar is run again and what we have is skipped in the container. That is a splice
    unless both runs gave the same bytes, so the whole is compared with one more run's checksum.
    """

    def __init__(self, source: PodFiles, arguments: Sequence[str], complaints: OutputHead) -> None:
        self.code = 0
        self._source = source
        self._arguments = arguments
        self._complaints = complaints
        self._send, self._receive = trio.open_memory_channel[bytes](4)
        self._md5 = new_md5()
        self._length = 0
        self._was_resumed = False

    async def run(self) -> None:
        """The stream ends only if this returns."""
        await self._source.retries.run(self._fetch_rest)
        if self._was_resumed:
            if await self._source.tar_digest(self._arguments) != self._md5.hexdigest():
                raise StreamError("the source changed while the copy was cut; nothing was copied")
        self._send.close()

    async def _fetch_rest(self) -> None:
        self._was_resumed = self._length > 0
        self.code = await self._source.tar_from(
            self._length, self._arguments, self._add, self._complaints
        )

    async def _add(self, data: bytes) -> None:
        self._md5.update(data)
        self._length += len(data)
        await self._send.send(data)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        """It may return more than `max_bytes`, which `tarfile` does not mind."""
        return await anext(self._receive, b"")

    async def aclose(self) -> None:
        """Discard the rest, and so wait for `run`."""
        async for _ in self._receive:
            pass
