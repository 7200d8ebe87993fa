"""Sending a container's log, with every log option.

Following a log polls. inotify would give events, but its instances and watches are limited for
each user, and containers that run as root share those limits with the server.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import trio

from ..errors import StreamError
from ..protocols import crilog
from ..protocols.errors import ProtocolError
from ..tasks import background
from .logfiles import LogFiles
from .outcomes import Completed
from .sessions import Session

_POLL_INTERVAL = 0.1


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


class LogSender:
    """Sends one log to one client. The request's handler owns it, and calls `run` once."""

    def __init__(
        self,
        session: Session,
        files: LogFiles,
        options: LogOptions,
        is_running: Callable[[], bool],
        send: Callable[[bytes], Awaitable[None]],
    ) -> None:
        self._session = session
        self._files = files
        self._options = options
        self._is_running = is_running
        self._send = send
        self._decoder = crilog.Decoder()
        self._at_line_start = True

    async def run(self) -> None:
        """Returns once the session has ended."""
        session = self._session
        with session.while_active(), session.failing_on_error("error reading the log"):
            if self._options.tail_lines is not None:
                await self._files.seek_to_tail(self._options.tail_lines)
            try:
                await (self._follow() if self._options.follow else self._send_existing())
            except ProtocolError as error:
                raise StreamError(str(error)) from None
            except trio.BrokenResourceError:
                return
            session.end(Completed())

    async def _send_existing(self) -> None:
        end = self._files.size  # stop at the present end, as a busy container keeps writing
        while self._files.tell() < end and await self._send_chunk():
            pass

    async def _follow(self) -> None:
        async with background() as nursery:
            nursery.start_soon(self._keep_looking_ahead)
            settled = False  # whether we have waited once since this file seemed complete
            while not self._at_limit():
                has_exited = not self._is_running()
                self._files.look_ahead()
                was_rotated = self._files.has_next
                if await self._send_chunk():
                    continue
                if settled and was_rotated:
                    self._files.advance()
                    settled = False
                elif settled and has_exited:
                    return
                else:
                    # A runtime may still write to the file just after a rotation or an exit.
                    settled = was_rotated or has_exited
                    await trio.sleep(_POLL_INTERVAL / 4 if was_rotated else _POLL_INTERVAL)

    async def _keep_looking_ahead(self) -> None:
        """Open rotated files before they are deleted, even while a slow client blocks `_follow`."""
        while True:
            await trio.sleep(_POLL_INTERVAL)
            self._files.look_ahead()

    async def _send_chunk(self) -> bool:
        """False if there is no more to send for now."""
        await trio.lowlevel.checkpoint()
        if self._at_limit() or not (data := self._files.read()):
            return False
        text = b"".join(map(self._render, self._decoder.receive(data)))
        if (limit := self._options.limit_bytes) is not None:
            text = text[: limit - self._session.bytes_out]
        if text:
            self._session.bytes_out += len(text)
            await self._send(text)
        return True

    def _at_limit(self) -> bool:
        return self._session.bytes_out == self._options.limit_bytes

    def _render(self, record: crilog.Record) -> bytes:
        options = self._options
        if record.stream not in options.streams:
            return b""
        if options.since is None and not options.timestamps:
            return record.content
        time = crilog.parse_time(record.time)
        if time is None or (options.since is not None and time < options.since):
            return b""
        stamped = options.timestamps and self._at_line_start
        self._at_line_start = record.content.endswith(b"\n")
        return crilog.format_time(time) + b" " + record.content if stamped else record.content
