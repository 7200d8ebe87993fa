"""One forwarded connection: a data channel and an error channel, joined to a pod's socket."""

import logging
from collections.abc import Awaitable
from contextlib import suppress

import trio

from streamsrv.common import limits
from streamsrv.common.errors import StreamError, describe
from streamsrv.common.pods import Pod
from streamsrv.common.tasks import STREAM_GONE, Notifier, background
from streamsrv.server.runtime.base import Runtime
from streamsrv.server.settings import Settings
from streamsrv.wire.transport.budget import Account
from streamsrv.wire.transport.channel import Channel
from streamsrv.wire.transport.forwardedend import ForwardedEnd
from streamsrv.wire.transport.link import Buffer
from streamsrv.wire.transport.sockets import BULK_READ_SIZE, READ_SIZE, SocketLink
from .sessions import Session

logger = logging.getLogger(__name__)

_UPLOAD_PIECE = 128 * limits.KiB  # small enough that a slow pod is seen to make progress
_MIN_DOWNLOAD = 64 * limits.KiB  # a reply longer than this counts as a download
_BACK_PRESSURE = 0.1  # a client that blocks a frame for this long is reading, not discarding
_FAST_LINK = 0.005  # a link is fast if it takes a frame within this time
_LAST_UPLOAD_TIMEOUT = 2


class ForwardedConnection:
    """One TCP connection to a pod's port. The session's `Forwarder` owns it.

    The forwarder runs `forward` once, and gives it both channels with `add`. It may call
    `report`, `reset`, `cut` and `cancel_soon` while `forward` runs.

    Each side gets EOF only if the other side has sent it. Any other ending resets the data channel
    and the pod's socket.
    """

    def __init__(
        self, session: Session, runtime: Runtime, pod: Pod, port: int, settings: Settings
    ) -> None:
        self.channels: dict[str, Channel] = {}
        self.quiet = False  # if set, a failure of this connection alone is only logged
        self.can_half_close = True
        self.client_handles_cuts = False  # see `portforward.StreamRole`
        self._complete = trio.Event()
        self._session = session
        self._runtime = runtime
        self._pod = pod
        self._port = port
        self._settings = settings
        self._scope = trio.CancelScope()
        self._upload_size = 0
        self._reply_size = 0  # sent since the client last sent anything
        self._maybe_aborted = False
        self._sending = False
        self._sent = Notifier()
        self._uploaded = trio.Event()

    def add(self, kind: str, channel: Channel) -> None:
        self.channels[kind] = channel
        if kind == "error":
            channel.discard_input()
        else:
            channel.on_reset = self.cancel_soon
        if len(self.channels) == 2:
            self._complete.set()

    def cut(self) -> None:
        if data := self.channels.get("data"):
            data.reset()
        self._scope.cancel()

    def cancel_soon(self) -> None:
        """For when the client has left: what it sent gets a short time to reach the pod."""
        self._scope.deadline = min(self._scope.deadline, trio.current_time() + _LAST_UPLOAD_TIMEOUT)

    def reset(self, why: str) -> None:
        self._log_failure(why)
        self.cut()

    def report(self, why: str) -> None:
        """Write to the error channel. That makes kubectl drop all its connections, and exit."""
        if error := self.channels.get("error"):
            where = f"port {self._port} to pod {self._pod.name}, uid {self._pod.uid}"
            error.write(f"error forwarding {where}: {why}".encode())

    def _log_failure(self, why: str, *, whole_pod: bool = False) -> None:
        pod = self._pod
        logger.info("port %d of pod %s/%s: %s", self._port, pod.namespace, pod.name, why)
        if whole_pod or not self.quiet:
            self.report(why)

    async def forward(self) -> None:
        is_whole = False
        with self._scope, self._session.failing_on_error("error forwarding a port"):
            try:
                with trio.move_on_after(self._settings.stream_creation_timeout):
                    await self._complete.wait()
                if not self._complete.is_set():
                    raise StreamError("timed out waiting for streams")
                async with self._runtime.dial(self._pod, self._port) as socket:
                    is_whole = await self._copy(self.channels["data"], ForwardedEnd(socket))
            except (OSError, *STREAM_GONE) as error:
                self._log_failure(describe(error))
            except StreamError as error:
                self._log_failure(str(error), whole_pod=True)
        if not is_whole:
            self.cut()
        for channel in self.channels.values():
            channel.discard_input()

    async def _copy(self, data: Channel, pod: ForwardedEnd) -> bool:
        """Returns whether both directions have come to their end."""
        async with background() as nursery:
            nursery.start_soon(self._upload, data, pod)
            await self._download(data, pod.stream)
            pod.check_eof()
            if self.can_half_close or self._session.outcome:
                for channel in self.channels.values():
                    channel.write_eof()
                await self._finish_upload()
        if not pod.sent_eof:
            await pod.wait_delivered()
        return pod.sent_eof

    async def _finish_upload(self) -> None:
        """The pod may have only half-closed, so go on uploading for as long as it takes data."""
        before = -1
        while not self._uploaded.is_set() and before != self._upload_size:
            before = self._upload_size
            with trio.move_on_after(limits.CLOSE_TIMEOUT):
                await self._uploaded.wait()

    async def _download(self, data: Channel, socket: trio.abc.ReceiveStream) -> None:
        def read_size() -> int:
            return data.room(size - limits.FRAME_HEAD)

        def receive_some() -> Awaitable[Buffer]:
            return socket.receive_some(read_size())

        size, receive = READ_SIZE, receive_some
        if isinstance(socket, SocketLink):
            # The view is valid until the next wait, and `write` is done with it before that.
            socket.read_size, receive = read_size, socket.receive_view
        while length := len(piece := await receive()):
            self._session.bytes_out += length
            self._reply_size += length
            began, self._sending = trio.current_time(), True
            data.write(piece)
            del piece
            try:
                await data.wait_for_room()
            except STREAM_GONE:
                return
            self._sending = False
            self._sent.notify()
            took = trio.current_time() - began
            if took > _BACK_PRESSURE:
                self._maybe_aborted = False
            # Long frames cost less, but on a slow link they would keep other connections waiting.
            is_fast_bulk = length > READ_SIZE // 2 and took < _FAST_LINK
            size = BULK_READ_SIZE if is_fast_bulk else READ_SIZE

    async def _upload(self, data: Channel, pod: ForwardedEnd) -> None:
        with suppress(*STREAM_GONE):
            while piece := await data.receive_some(_UPLOAD_PIECE):
                self._session.bytes_in += len(piece)
                self._upload_size += len(piece)
                self._reply_size = 0
                with Account(self._session.budget, len(piece)):
                    await pod.send_all(piece)
                del piece
            # Over WebSocket channels, a normal close frame is the client's only way to say EOF.
            if data.received_fin or not (self.can_half_close or data.was_reset):
                await pod.send_eof()
        data.discard_input()
        self._uploaded.set()
        if pod.send_failed:
            return  # the pod's answer may still be there to read
        if not pod.sent_eof:
            await pod.wait_delivered()
            self.cut()
        elif data.was_reset:
            self.cut()
        elif self._reply_size > _MIN_DOWNLOAD and not self.client_handles_cuts:
            await self._reset_if_aborted()

    async def _reset_if_aborted(self) -> None:
        """Close the pod's socket if the client has aborted a download.

        kubectl aborts a download by half-closing and then discarding data. That differs from a
        real half-close only in that it comes in mid-download, and no back-pressure follows.
        """
        if timeout := self._settings.forward_stall_timeout:
            self._maybe_aborted = True
            await trio.sleep(timeout)
            if self._sending:  # this very frame may turn out to meet back-pressure
                await self._sent.wait()
            if self._maybe_aborted:
                self.quiet = True  # kubectl's own client has gone, and others must not be dropped
                self.reset(f"closed {timeout:g}s after its client stopped in mid-download")
