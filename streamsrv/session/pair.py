"""One forwarded connection: a data channel and an error channel, joined to a pod's socket."""

import logging

import trio

from .. import limits
from ..errors import StreamError
from ..pods import Pod
from ..runtime.base import Runtime
from ..tasks import STREAM_GONE, background
from ..transport.channel import Channel
from ..transport.sockets import LONG_TURN, TURN, SocketLink
from .registry import Session

logger = logging.getLogger(__name__)

_UPLOAD_PIECE = 128 * limits.KiB  # small enough that a slow pod is seen to make progress
_DOWNLOAD_UNDER_WAY = 64 * limits.KiB
_READER_IS_REAL = 0.1  # a client that pushes back this long is not just discarding
_FAST_LINK = 0.005
_LAST_UPLOAD_TIMEOUT = 2


class Pair:
    def __init__(self, session: Session, runtime: Runtime, pod: Pod, port: int) -> None:
        self.channels: dict[str, Channel] = {}
        self.quiet = False  # keep a failed connection off the error channel
        self.can_half_close = True
        self._complete = trio.Event()
        self._session = session
        self._runtime = runtime
        self._pod = pod
        self._port = port
        self._scope = trio.CancelScope()
        self._upload_size = 0
        self._reply_size = 0  # sent since the client last sent anything
        self._maybe_aborted = False
        self._sending = False
        self._uploaded = trio.Event()

    def add(self, kind: str, channel: Channel) -> None:
        self.channels[kind] = channel
        if kind == "error":
            channel.discard_input()
        else:
            channel.on_reset = self.wind_down
        if len(self.channels) == 2:
            self._complete.set()

    def cut(self) -> None:
        self._scope.cancel()

    def wind_down(self) -> None:
        """The client has left; what it sent before that gets a moment to reach the pod."""
        self._scope.deadline = min(self._scope.deadline, trio.current_time() + _LAST_UPLOAD_TIMEOUT)

    def give_up(self, why: str) -> None:
        self._failed(why)
        self.channels["data"].reset()
        self.cut()

    def tell(self, why: str) -> None:
        """Any text here makes kubectl drop every connection, and exit."""
        if error := self.channels.get("error"):
            where = f"port {self._port} to pod {self._pod.name}, uid {self._pod.uid}"
            error.write(f"error forwarding {where}: {why}".encode())

    def _failed(self, why: str, *, whole_pod: bool = False) -> None:
        pod = self._pod
        logger.info("port %d of pod %s/%s: %s", self._port, pod.namespace, pod.name, why)
        if whole_pod or not self.quiet:
            self.tell(why)

    async def forward(self) -> None:
        with self._scope, self._session.failing_on_error("error forwarding a port"):
            try:
                with trio.move_on_after(self._session.settings.stream_creation_timeout):
                    await self._complete.wait()
                if not self._complete.is_set():
                    raise StreamError("timed out waiting for streams")
                async with self._runtime.dial(self._pod, self._port) as socket:
                    await self._copy(self.channels["data"], socket)
            except (OSError, *STREAM_GONE) as error:
                self._failed(str(error))
            except StreamError as error:
                self._failed(str(error), whole_pod=True)
        for channel in self.channels.values():
            channel.discard_input()

    async def _copy(self, data: Channel, socket: trio.abc.HalfCloseableStream) -> None:
        try:
            async with background() as nursery:
                nursery.start_soon(self._upload, data, socket)
                await self._download(data, socket)
                if self.can_half_close or self._session.result:
                    for channel in self.channels.values():
                        channel.write_eof()
                    await self._finish_upload()
        except BaseException:
            if isinstance(socket, SocketLink) and not self._uploaded.is_set():
                socket.abort()
            raise

    async def _finish_upload(self) -> None:
        """The pod may have only half-closed: what the client has sent still goes to it."""
        before = -1
        while not self._uploaded.is_set() and before != self._upload_size:
            before = self._upload_size
            with trio.move_on_after(limits.CLOSE_TIMEOUT):
                await self._uploaded.wait()

    async def _download(self, data: Channel, socket: trio.abc.ReceiveStream) -> None:
        # A view is safe here, because `send_frame` has copied it before it first waits.
        receive = socket.receive_view if isinstance(socket, SocketLink) else socket.receive_some
        size = TURN
        while piece := await receive(size - limits.FRAME_HEAD):
            self._session.bytes_out += len(piece)
            self._reply_size += len(piece)
            began, self._sending = trio.current_time(), True
            try:
                await data.send_frame(piece)
            except STREAM_GONE:
                return
            self._sending = False
            took = trio.current_time() - began
            if took > _READER_IS_REAL:
                self._maybe_aborted = False
            # Long frames cost less, but on a slow link they would keep other connections waiting.
            size = LONG_TURN if len(piece) > TURN // 2 and took < _FAST_LINK else TURN
            del piece

    async def _upload(self, data: Channel, socket: trio.abc.HalfCloseableStream) -> None:
        try:
            while piece := await data.receive_some(_UPLOAD_PIECE):
                self._session.bytes_in += len(piece)
                self._upload_size += len(piece)
                self._reply_size = 0
                await socket.send_all(piece)
                del piece
            await socket.send_eof()
        except STREAM_GONE:
            data.discard_input()  # the pod's answer may still be there to read
        self._uploaded.set()
        if data.was_reset:
            self.cut()
        elif self._reply_size > _DOWNLOAD_UNDER_WAY:
            await self._cut_if_aborted()

    async def _cut_if_aborted(self) -> None:
        """When its client aborts a download, kubectl sends a mere FIN and discards the rest.

        That looks like a half-close, except that it comes in mid-download and that nothing
        pushes back afterwards.
        """
        if timeout := self._session.settings.forward_stall_timeout:
            self._maybe_aborted = True
            await trio.sleep(timeout)
            while self._maybe_aborted and self._sending:  # this may be the push-back
                await trio.sleep(_READER_IS_REAL)
            if self._maybe_aborted:
                self.quiet = True  # nobody is left to tell
                self.give_up(f"closed {timeout:g}s after its client stopped in mid-download")
