"""Reading a container's log over one connection after another, with no line lost or repeated."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

import trio

from streamsrv.client.cuts import LONGEST_PAUSE, Notice, Patience
from streamsrv.client.lines import Unread
from streamsrv.client.podclient import PodClient
from streamsrv.common.errors import NotFound, Refused, StreamError, Unavailable
from streamsrv.wire.remote.http import HttpError, Response
from .cursor import LogComplaint, LogCursor
from .reading import STATUS_LAG, LogRequest, Run, expect_whole, open_log, run_of

Lines = AsyncGenerator[bytes, None]

_SILENCE = 10  # after this long without a line, check that the log really has none
_LATE = 2  # how long a line that the log has may then take to come


async def read_lines(
    client: PodClient,
    request: LogRequest,
    reconnect: float | None,
    notice: Notice,
    on_gap: Notice | None = None,
) -> Lines:
    """A log in blocks of whole lines, over plain HTTP. Without `on_gap`, a gap raises."""
    if reconnect:
        log = ResumingLog(client, request, reconnect, notice, on_gap or _fail)
        async with aclosing(log.read_run()) as blocks:
            async for block in blocks:
                yield block
        return
    async with open_log(client, request, plain=True) as receive:
        unread = Unread()
        while (lines := unread.take_lines()) != b"":
            if lines:
                yield lines
            else:
                unread.add(await receive())


def _fail(text: str) -> None:
    raise StreamError(text)


class ResumingLog:
    """One container's log, whose reader keeps its place across cuts and restarts.

    It holds a connection only while a generator of `read_run` is open; use `aclosing` on that.
    `on_gap` is told of lines that can no longer be had, and may raise.
    """

    def __init__(
        self, client: PodClient, request: LogRequest, seconds: float, notice: Notice, on_gap: Notice
    ) -> None:
        self._run: Run | None = None  # the one being read, or read last; None if it is not known
        self._client = client
        self._request = request
        self._name = f"{request.pod}/{request.container}"
        self._patience = Patience(seconds, lambda text: notice(f"{self._name}: {text}"))
        self._silence = min(_SILENCE, seconds) or float("inf")
        self._on_gap = on_gap
        self._cursor = LogCursor(keep_timestamps=request.timestamps)
        self._unfinished = b""
        self._made_at = trio.current_time()
        self._has_overlap = False  # whether the cursor's place is in the run being read
        self._ended_at: float | None = None  # when a followed log last began to end normally

    async def read_run(self, run: Run | None = None) -> Lines:
        """Yield whole lines until `run` has ended. By default that is the run there is now."""
        self._run = run
        self._has_overlap = False
        self._ended_at = None
        self._unfinished = b""
        while True:
            request = None
            try:
                if not (request := await self._next_request()):
                    if rest := self._cursor.filter(self._unfinished):
                        yield rest
                    return
                self._unfinished = b""
                async with aclosing(self._read(request)) as lines:
                    async for block in lines:
                        yield block
            except StreamError as error:
                if request and self._is_no_longer_kept(request, error):
                    if self._ended_at is None:
                        self._on_gap(f"{self._name}: lines may be missing: {error}")
                    return
                # A kubelet that has just started knows no pod. The API server has shown this one.
                is_early = request and isinstance(error, NotFound)
                await self._patience.pause_after(Unavailable(str(error)) if is_early else error)
                continue
            if request.follow:
                await self._pause_after_end()
            elif not self._is_taking_tail(request):
                return

    async def _next_request(self) -> LogRequest | None:
        """A followed log is whole only once it has been read to its end after its run stopped."""
        try:
            pod = await self._client.pod(self._request.pod)
        except NotFound:
            if self._ended_at is None:
                raise
            return None
        now = run_of(pod, self._request.container) if pod else None
        run = self._run = self._run or now
        if self._ended_at is not None and (not (now and run) or now.is_deleted):
            return None
        request = replace(self._request, timestamps=True)
        if now and run:
            if now.uid != run.uid:
                if self._ended_at is None:
                    raise NotFound(f"the pod {request.pod} has been replaced")
                return None
            # The log of the run before the current one can still be read, as `previous`.
            readable_until = run.number if request.previous else run.number + 1
            if now.number > readable_until:
                self._on_gap(f"{self._name}: lines may be missing: the container has restarted")
                return None
            request = replace(request, previous=request.previous or now.number > run.number)
        is_live = not request.previous and (not now or now.is_running)
        request = replace(request, follow=request.follow and is_live)
        if since := self._cursor.rewind(same_run=self._has_overlap):
            return replace(request, tail=None, since=None, since_time=since)
        if request.since:
            request = replace(request, since=request.since + trio.current_time() - self._made_at)
        if request.tail is not None:  # an ending request, with at least a line, gives us a place
            return replace(request, follow=False, tail=request.tail or 1)
        return request

    def _is_no_longer_kept(self, request: LogRequest, error: StreamError) -> bool:
        """Whether the node has removed the run that we were following."""
        is_refused = isinstance(error, Refused) and error.status == 400
        is_over = self._run is not None and self._request.follow and not request.follow
        return is_over and (is_refused or isinstance(error, LogComplaint))

    def _is_taking_tail(self, request: LogRequest) -> bool:
        return request.tail is not None and self._request.follow

    async def _read(self, request: LogRequest) -> Lines:
        unread, cursor = Unread(), self._cursor
        is_wanted = request.tail is None or self._request.tail != 0
        is_last = not (request.follow or self._is_taking_tail(request))
        whole = await expect_whole(self._client, request) if is_last else None
        async with self._client.get(request.path(self._client)) as response:
            while True:
                while (lines := unread.take_lines()) is None:
                    data = await self._receive(response, request)
                    unread.add(whole.filter(data) if whole else data)
                if not (is_last or lines.endswith(b"\n")) and lines[:1].isdigit():
                    self._unfinished = lines  # it will be read again, unless the pod has gone
                    break
                new = cursor.filter(lines)
                if cursor.has_gap:
                    cursor.has_gap = False
                    self._on_gap(f"{self._name}: lines may be missing: the log has been rotated")
                if lines and cursor.has_caught_up:
                    self._patience.reset()
                if new:
                    self._has_overlap, self._ended_at = True, None
                    if is_wanted:
                        yield new
                if not lines.endswith(b"\n"):
                    break
        if self._is_taking_tail(request):
            cursor.settle(lines)
            self._request = replace(self._request, tail=None)

    async def _receive(self, response: Response, request: LogRequest) -> bytes:
        """HTTP has no pings, so a link that has gone silent looks like a quiet container."""
        while True:
            with trio.move_on_after(self._silence):
                return await response.receive_some()
            if not request.follow or await self._is_behind():
                with trio.move_on_after(_LATE if request.follow else _SILENCE):
                    return await response.receive_some()
                raise Unavailable("the connection has gone silent")
            self._patience.reset()

    async def _is_behind(self) -> bool:
        last_line = replace(
            self._request, follow=False, previous=False, tail=1, timestamps=True, limit_bytes=2**16
        )
        with trio.move_on_after(_SILENCE):
            async with self._client.get(last_line.path(self._client)) as response:
                return self._cursor.is_ahead(await response.read(2**16))
        return True

    async def _pause_after_end(self) -> None:
        """The container has stopped and its status lags, or an API server has lost the node."""
        now = trio.current_time()
        if self._ended_at is None:
            self._ended_at = now
        elif now - self._ended_at > STATUS_LAG:
            self._ended_at = None
            await self._patience.pause_after(HttpError("the log ends, but its container runs"))
        else:
            await trio.sleep(min(now - self._ended_at + 0.1, LONGEST_PAUSE))
