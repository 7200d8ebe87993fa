"""Reading the frames of an HTTP/2 client that is not trusted: one at a time, and each at a cost."""

import re
from collections.abc import Iterator
from typing import Any, cast

import h2.events
import h2.exceptions
import hpack
from h2.frame_buffer import FrameBuffer
from h2.settings import SettingCodes
from hyperframe.exceptions import HyperframeError
from hyperframe.frame import Frame, HeadersFrame, SettingsFrame, WindowUpdateFrame

from streamsrv.common import limits
from streamsrv.protocols.errors import LimitExceeded
from streamsrv.wire.transport.http2 import GracefulH2, Header
from streamsrv.wire.transport.pacing import Pace
from . import costs, heads

_KNOWN_SETTINGS = frozenset(SettingCodes)
# A block may begin with two new sizes for the table (RFC 7541 section 4.2). hpack takes any number.
_THREE_TABLE_SIZES = re.compile(rb"(?:[\x20-\x3e]|\x3f[\x80-\xff]*[\x00-\x7f]){3}")


class _Decoded(hpack.Decoder):
    """Stands in for h2's decoder, so that a block's decoding and its checks are paced apart."""

    fields: list[Header]

    def decode(self, data: bytes, raw: bool = False) -> Any:
        fields, self.fields = self.fields, []
        return fields


class PacedH2(GracefulH2):
    """A server's h2 connection that takes one frame at a time.

    In place of `receive_data`, `prepare` and `receive` each of `frames`. All three raise
    `LimitExceeded` or h2's `ProtocolError`, and the caller then closes the connection.
    """

    def __init__(self, pace: Pace) -> None:
        settings = {
            SettingCodes.MAX_CONCURRENT_STREAMS: limits.HTTP2_STREAMS,
            SettingCodes.MAX_HEADER_LIST_SIZE: heads.MAX_HTTP2_HEAD,
            SettingCodes.ENABLE_CONNECT_PROTOCOL: 1,
        }
        super().__init__(client=False, settings=settings)
        self.decoder = self._decoded = _Decoded()
        self._pace = pace
        self._hpack = hpack.Decoder(heads.MAX_HTTP2_HEAD)
        self._buffer = FrameBuffer(server=True)
        self._buffer.max_frame_size = self.max_inbound_frame_size
        self._unframed = 0  # bytes received in reads that completed no frame or header block

    def frames(self, data: bytes) -> Iterator[Frame]:
        # h2 would buffer a frame of 16 MiB before it looked at the size.
        if self._unframed > heads.MAX_HTTP2_HEAD + self.max_inbound_frame_size:
            raise LimitExceeded(heads.TOO_LARGE_FOR_HTTP2)
        self._unframed += len(data)
        self._buffer.add_data(data)
        try:
            for frame in self._buffer:
                self._unframed = 0
                yield frame
        except HyperframeError as error:
            raise h2.exceptions.ProtocolError(str(error)) from None

    async def prepare(self, frame: Frame) -> None:
        """Do the slow part of receiving `frame`, and wait until there is room for the rest."""
        if isinstance(frame, HeadersFrame):
            await self._decode(frame.data)
            return
        cost = costs.FRAME
        if isinstance(frame, SettingsFrame):
            cost += frame.body_len / 6 * costs.FIELD
            # h2 would remember each of 65,536 unknown settings.
            frame.settings = {k: v for k, v in frame.settings.items() if k in _KNOWN_SETTINGS}
        if isinstance(frame, SettingsFrame | WindowUpdateFrame) and not frame.stream_id:
            cost += len(self.streams) * costs.WAKING_A_STREAM
        await self._pace(cost)

    def receive(self, frame: Frame) -> list[h2.events.Event]:
        return self._receive_frame(frame)

    async def _decode(self, block: bytes) -> None:
        if len(block) > heads.MAX_HTTP2_HEAD:
            raise LimitExceeded(heads.TOO_LARGE_FOR_HTTP2)
        if _THREE_TABLE_SIZES.match(block):
            raise h2.exceptions.ProtocolError("malformed header block")
        await self._pace(costs.HPACK_BYTE * len(block))
        try:
            fields = cast(list[Header], self._hpack.decode(block, raw=True))
        except hpack.OversizedHeaderListError:
            raise LimitExceeded(heads.TOO_LARGE_FOR_HTTP2) from None
        except hpack.HPACKError:  # its message may quote a token
            raise h2.exceptions.ProtocolError("malformed header block") from None
        target = dict(fields).get(b":path", b"")
        size = sum(len(name) + len(value) for name, value in fields)
        await self._pace(costs.of_request(target, len(fields), size))
        self._decoded.fields = fields
