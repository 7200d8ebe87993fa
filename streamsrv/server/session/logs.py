"""Sending a container's log, with every log option."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import trio

from streamsrv.common import limits
from streamsrv.common.errors import StreamError
from streamsrv.common.tasks import background
from streamsrv.protocols import crilog
from streamsrv.protocols.errors import ProtocolError
from streamsrv.wire.transport.budget import Account
from streamsrv.wire.transport.pacing import Share
from .logfiles import LogFiles, cost_of
from .logpoller import INTERVAL, LogPoller
from .outcomes import Completed
from .sessions import Session

_CHUNK = 128 * limits.KiB
_COPIES = 2  # of a chunk, besides the one in an outbox, while a slow client holds it up


@dataclass(frozen=True)
class LogOptions:
    """The fields of Kubernetes' PodLogOptions, parsed and checked."""

    follow: bool = False
    previous: bool = False
    timestamps: bool = False
    tail_lines: int | None = None
    since: int | None = None  # Unix nanoseconds
    limit_bytes: int | None = None
    streams: tuple[bytes, ...] = (b"stdout", b"stderr")


class LogReaders:
    """What all of a worker's log sessions have in common. `nursery` must outlive them."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self.share = Share()
        self.poller = LogPoller(nursery)


class LogSender:
    """Sends one log to one client. The request's handler owns it, and calls `run` once."""

    def __init__(
        self,
        session: Session,
        readers: LogReaders,
        files: LogFiles,
        options: LogOptions,
        is_running: Callable[[], bool],
        send: Callable[[bytes], Awaitable[None]],
    ) -> None:
        self._session = session
        self._pace = readers.share.take
        self._poller = readers.poller
        self._files = files
        self._options = options
        self._is_running = is_running
        self._send = send
        self._renderer = crilog.Renderer(options.streams, options.since, options.timestamps)

    async def run(self) -> None:
        """Returns once the session has ended."""
        session = self._session
        with session.while_active(), session.failing_on_error("error reading the log"):
            if self._options.tail_lines is not None:
                await self._files.seek_to_tail(self._options.tail_lines, self._pace)
            try:
                await (self._follow() if self._options.follow else self._send_existing())
            except ProtocolError as error:
                raise StreamError(str(error)) from None
            except trio.BrokenResourceError:
                return
            session.end(Completed())

    async def _send_existing(self) -> None:
        files = self._files  # stop where the file ended at first, as a busy container keeps writing
        while files.position < files.size and await self._send_chunk():
            pass

    async def _follow(self) -> None:
        files = self._files
        async with background() as nursery:
            nursery.start_soon(self._keep_looking_ahead)
            settled = False  # whether we have waited once since this file seemed complete
            while not self._at_limit():
                has_exited = not self._is_running()
                if has_exited:
                    await files.look_ahead()
                was_rotated = files.has_next
                if await self._send_chunk():
                    continue
                if settled and was_rotated:
                    await files.advance()
                    settled = False
                elif settled and has_exited:
                    return files.check_complete()
                elif was_rotated or has_exited:
                    settled = True
                    # A runtime may still write to the file just after a rotation or an exit.
                    await trio.sleep(INTERVAL / 4 if was_rotated else INTERVAL)
                else:
                    settled = False
                    await self._poller.wait_until(
                        files.path, lambda now: files.has_more(now) or not self._is_running()
                    )

    async def _keep_looking_ahead(self) -> None:
        """Open rotated files before they are deleted, even while a slow client blocks `_follow`."""
        while True:
            await self._poller.wait_until(self._files.path, self._files.should_look_ahead)
            await self._files.look_ahead()

    async def _send_chunk(self) -> bool:
        """False if there is no more to send for now."""
        if self._at_limit():
            return False
        size = self._session.budget.read_size(_CHUNK)
        with Account(self._session.budget, _COPIES * size) as account:
            if not (data := await self._files.read(size)):
                return False
            await self._pace(cost_of(data))
            data = self._renderer.receive(data)
            if (limit := self._options.limit_bytes) is not None:
                data = data[: limit - self._session.bytes_out]
            if data:
                account.set(_COPIES * len(data))
                self._session.bytes_out += len(data)
                await self._send(data)
        return True

    def _at_limit(self) -> bool:
        return self._session.bytes_out == self._options.limit_bytes
