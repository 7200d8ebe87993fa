"""One of the kubelet's connections, joined to one of the runtime's frame by frame.

The two ends keep each other's flow control and settings, as if they were connected directly.
The runtime never sees a call that the relay takes: its stream id is just skipped. For that, request
headers are encoded anew, while response headers pass unchanged.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

import trio

from streamsrv.common import limits
from streamsrv.common.tasks import STREAM_GONE, background
from streamsrv.protocols import grpc, h2frames
from streamsrv.protocols.grpc import Header
from streamsrv.protocols.h2frames import DATA, END_STREAM, HEADERS, RST_STREAM, WINDOW_UPDATE, Frame
from streamsrv.server.runtime.cri.rpc import SERVICE
from streamsrv.wire.transport.link import Link, Outbox
from .urls import METHODS

_LAST_FRAMES_TIMEOUT = 5
_UNAVAILABLE = b"%d" % grpc.Code.UNAVAILABLE


@dataclass
class RelayedCall:
    """One gRPC call of the kubelet's. The last two fields are for one that the relay takes."""

    headers: list[Header]
    began: float
    body: bytearray = field(default_factory=bytearray)
    answering: trio.CancelScope | None = None

    @property
    def method(self) -> str:
        return dict(self.headers).get(b":path", b"").decode("latin-1").removeprefix(SERVICE)


# Gives a whole request's response message, if there is one, and its status headers
AnswerCall = Callable[[RelayedCall], Awaitable[tuple[bytes | None, list[Header]]]]
# Is told of a call's `grpc-status`, or None if it was cancelled
CountCall = Callable[[RelayedCall, bytes | None], None]


class Passthrough:
    """Copies frames both ways until either side closes. Its caller owns the links; `run` once."""

    def __init__(self, kubelet: Link, runtime: Link, answer: AnswerCall, count: CountCall) -> None:
        self._kubelet, self._runtime = kubelet, runtime
        self._to_kubelet, self._to_runtime = Outbox(kubelet), Outbox(runtime)
        self._requests = h2frames.Decoder(from_client=True)
        self._responses = h2frames.Decoder(from_client=False)
        self._answer, self._count = answer, count
        self._calls: dict[int, RelayedCall] = {}  # the open ones, by stream id
        self._last_stream_id = 0
        self._early: list[bytes] | None = []  # our frames, until the runtime's SETTINGS has passed
        self._debt = 0  # what our own DATA has taken of the kubelet's connection window
        self._ending_status: bytes | None = None

    async def run(self) -> None:
        """Raises `ProtocolError`."""
        try:
            async with background() as self._tasks:
                self._tasks.start_soon(self._to_kubelet.run)
                self._tasks.start_soon(self._to_runtime.run)
                self._to_runtime.write(h2frames.PREFACE)
                self._tasks.start_soon(self._copy_requests)
                await self._copy_responses()
                self._ending_status = _UNAVAILABLE
                with trio.move_on_after(_LAST_FRAMES_TIMEOUT), suppress(*STREAM_GONE):
                    await self._to_kubelet.drain()
        finally:
            for stream_id in list(self._calls):
                self._end(stream_id, self._ending_status)

    async def _copy_requests(self) -> None:
        with suppress(*STREAM_GONE):
            while data := await self._kubelet.receive_view():
                if frames := b"".join(map(self._pass_request, self._requests.receive(data))):
                    self._to_runtime.write(frames)
                if self._to_runtime.size > limits.SEND_BACKLOG:
                    await self._to_runtime.drain()
        self._tasks.cancel_scope.cancel()

    async def _copy_responses(self) -> None:
        with suppress(*STREAM_GONE):
            while data := await self._runtime.receive_view():
                if not (frames := list(self._responses.receive(data))):
                    continue
                early, self._early = self._early or (), None
                self._to_kubelet.write(b"".join([*(frame.raw for frame in frames), *early]))
                for frame in frames:  # only now, since the kubelet is waiting for them
                    self._note_response(frame)
                if self._to_kubelet.size > limits.SEND_BACKLOG:
                    await self._to_kubelet.drain()

    def _note_response(self, frame: Frame) -> None:
        if frame.type == HEADERS:
            headers = self._responses.headers(frame)
            if frame.flags & END_STREAM:
                self._end(frame.stream_id, dict(headers).get(b"grpc-status", b""))
        elif frame.type == RST_STREAM:
            self._end(frame.stream_id, None)

    def _pass_request(self, frame: Frame) -> bytes:
        """What the runtime is to get in place of `frame`."""
        if not (stream_id := frame.stream_id):
            return self._pass_control(frame)
        headers = self._requests.headers(frame) if frame.type == HEADERS else None
        if headers is not None and stream_id > self._last_stream_id:
            self._last_stream_id = stream_id
            opened = self._calls[stream_id] = RelayedCall(headers, trio.current_time())
            if opened.method in METHODS:
                opened.answering = trio.CancelScope()
        call = self._calls.get(stream_id)
        if frame.type == RST_STREAM:
            self._end(stream_id, None)
        if not call or call.answering:
            self._take(frame, call)
            return b""
        if headers is None:
            return frame.raw
        return h2frames.encode_headers(stream_id, headers, frame.flags & END_STREAM)

    def _take(self, frame: Frame, call: RelayedCall | None) -> None:
        """Consume a frame of a call that is ours, or is over."""
        if frame.type == DATA and (size := len(frame.payload)):
            self._send(h2frames.encode_window_update(0, size))
            if call and len(call.body) <= 2 * grpc.MAX_MESSAGE:  # parsing it will refuse the rest
                call.body += frame.content
            if call and not frame.flags & END_STREAM:
                self._send(h2frames.encode_window_update(frame.stream_id, size))
        if call and frame.type in (DATA, HEADERS) and frame.flags & END_STREAM:
            self._tasks.start_soon(self._respond, frame.stream_id, call)

    async def _respond(self, stream_id: int, call: RelayedCall) -> None:
        assert call.answering
        with call.answering:
            await trio.lowlevel.checkpoint_if_cancelled()
            message, status = await self._answer(call)
            frames, head = b"", list(grpc.RESPONSE_HEADERS)
            if message is not None:
                body = grpc.encode_message(message)
                self._debt += len(body)
                frames = h2frames.encode_headers(stream_id, head)
                frames, head = frames + h2frames.encode(DATA, 0, stream_id, body), []
            self._send(frames + h2frames.encode_headers(stream_id, head + status, END_STREAM))
            self._end(stream_id, dict(status).get(b"grpc-status", b""))

    def _pass_control(self, frame: Frame) -> bytes:
        """Keep from the runtime what our own DATA has caused.

        gRPC pings after it receives data, and a server drops a client that pings without cause.
        """
        if frame.type == h2frames.PING and not frame.flags & h2frames.ACK:
            self._send(h2frames.encode(h2frames.PING, h2frames.ACK, 0, frame.payload))
            return b""
        if frame.type != WINDOW_UPDATE or not self._debt:
            return frame.raw
        size = int.from_bytes(frame.payload)
        repaid = min(self._debt, size)
        self._debt -= repaid
        return h2frames.encode_window_update(0, size - repaid) if size > repaid else b""

    def _send(self, frames: bytes) -> None:
        if self._early is None:
            self._to_kubelet.write(frames)
        else:
            self._early.append(frames)

    def _end(self, stream_id: int, status: bytes | None) -> None:
        if call := self._calls.pop(stream_id, None):
            if call.answering:
                call.answering.cancel()
            self._count(call, status)
