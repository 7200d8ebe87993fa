"""Reading the frames of an HTTP/2 client that is not trusted: one at a time, and each at a cost."""

from collections.abc import Iterator
from typing import Any

import h2.events
import h2.exceptions
import hpack
from h2.frame_buffer import FrameBuffer
from h2.settings import SettingCodes
from hyperframe.exceptions import HyperframeError
from hyperframe.frame import Frame, HeadersFrame, SettingsFrame, WindowUpdateFrame

from streamsrv.common import limits
from streamsrv.protocols.errors import LimitExceeded
from streamsrv.wire.transport.budget import Account
from streamsrv.wire.transport.http2 import GracefulH2, Header
from streamsrv.wire.transport.pacing import Pace

from . import costs, heads
from .fields import FieldDecoder

_KNOWN_SETTINGS = frozenset(SettingCodes)
_SHORT_TARGET = (b":path", b"/")


class _Decoded(hpack.Decoder):
    """Stands in for h2's decoder, and gives it the fields that `FieldDecoder` has ready."""

    fields: list[Header]

    def decode(self, data: bytes, raw: bool = False) -> Any:
        fields, self.fields = self.fields, []
        return [hpack.HeaderTuple(*field) for field in fields]


class PacedH2(GracefulH2):
    """A server's h2 connection that takes one frame at a time.

    In place of `receive_data`, `prepare` and `receive` each of `frames`. All three raise
    `LimitExceeded` or h2's `ProtocolError`, and the caller then closes the connection.
    """

    def __init__(self, pace: Pace, account: Account) -> None:
        """`account` is charged for a large header block until it has been received."""
        settings = {
            SettingCodes.MAX_CONCURRENT_STREAMS: limits.HTTP2_STREAMS,
            SettingCodes.MAX_HEADER_LIST_SIZE: limits.REQUEST_HEAD,
            SettingCodes.ENABLE_CONNECT_PROTOCOL: 1,
        }
        super().__init__(client=False, settings=settings)
        self.decoder = self._decoded = _Decoded()
        self._pace = pace
        self._account = account
        self._fields = FieldDecoder()
        self._buffer = FrameBuffer(server=True)
        self._buffer.max_frame_size = self.max_inbound_frame_size
        self._long_target = b""
        self._unframed = 0  # bytes received in reads that completed no frame or header block

    def frames(self, data: bytes) -> Iterator[Frame]:
        # h2 would buffer a frame of 16 MiB before it looked at the size.
        if self._unframed > limits.REQUEST_HEAD:
            raise LimitExceeded(heads.TOO_LARGE)
        self._unframed += len(data)
        if not heads.charge(self._account, self._unframed):
            raise LimitExceeded(heads.NO_ROOM)
        self._buffer.add_data(data)
        try:
            for frame in self._buffer:
                self._unframed = 0
                yield frame
                self._account.set(0)
        except HyperframeError as error:
            raise h2.exceptions.ProtocolError(str(error)) from None

    async def prepare(self, frame: Frame) -> None:
        """Do the slow part of receiving `frame`, and wait until there is room for the rest."""
        if isinstance(frame, HeadersFrame):
            return await self._decode(frame)
        cost = costs.FRAME
        if isinstance(frame, SettingsFrame):
            cost += frame.body_len / 6 * costs.FIELD
            # h2 would remember each of 65,536 unknown settings.
            frame.settings = {k: v for k, v in frame.settings.items() if k in _KNOWN_SETTINGS}
        if isinstance(frame, SettingsFrame | WindowUpdateFrame) and not frame.stream_id:
            cost += len(self.streams) * costs.WAKING_A_STREAM
        await self._pace(cost)

    def receive(self, frame: Frame) -> list[h2.events.Event]:
        target, self._long_target = self._long_target, b""
        events = self._receive_frame(frame)
        if target and events and isinstance(request := events[0], h2.events.RequestReceived):
            index = request.headers.index(hpack.HeaderTuple(*_SHORT_TARGET))
            request.headers[index] = hpack.HeaderTuple(b":path", target)
        return events

    async def _decode(self, frame: HeadersFrame) -> None:
        fields: list[Header] = []
        try:
            for cost in self._fields.decode(frame.data, fields):
                await self._pace(cost)
        except hpack.HPACKError:  # its message may quote a token
            raise h2.exceptions.ProtocolError("malformed header block") from None
        target = dict(fields).get(b":path", b"")
        size = sum(len(name) + len(value) for name, value in fields) - len(target)
        await self._pace(costs.of_request(target, len(fields), size))
        # h2 checks each byte of a field in Python, so it is shown a short target for a long one.
        if len(target) > heads.MAX_PATH:
            if any(byte in target for byte in b"\0\r\n"):
                raise h2.exceptions.ProtocolError("illegal character in :path")
            fields[fields.index((b":path", target))] = _SHORT_TARGET
            self._long_target = target
        self._decoded.fields, frame.data = fields, b""
