"""SPDY inside a WebSocket, as kubectl's port-forward has it."""

import math

from streamsrv.protocols import websocket
from streamsrv.protocols.errors import ProtocolError
from .link import Buffer, Link
from .spdy import REPLY_WORK, SpdyConnection


class TunnelledSpdyConnection(SpdyConnection):
    """SPDY carried in binary WebSocket messages. The message boundaries have no meaning."""

    def __init__(self, link: Link, *, client: bool) -> None:
        super().__init__(link, client=client)
        self._codec = websocket.Codec(client=client, work=self._work, borrow=True)

    def _write(self, head: bytes, body: Buffer = b"") -> None:
        super()._write(*self._codec.message_parts(head, body))

    def _receive(self, data: Buffer) -> None:
        if self._decoder.unparsed:
            super()._receive(b"")
        for event in self._codec.receive(data):
            match event:
                case websocket.Fragment(text=True):
                    raise ProtocolError("a text message in a SPDY tunnel")
                case websocket.Fragment():
                    super()._receive(event.data)
                case websocket.Ping():
                    self._work.left -= REPLY_WORK
                    self._ping_rate.count()
                    super()._write(self._codec.control(websocket.Pong(event.payload)))
                case websocket.Close():
                    # The few bytes that were parsed along with the close frame come before it.
                    left, self._work.left = self._work.left, math.inf
                    super()._receive(b"")
                    self._work.left = left
                    self._receive_close(normal=event.code == websocket.NORMAL_CLOSURE)

    def _has_unparsed(self) -> bool:
        return bool(self._codec.unparsed or self._decoder.unparsed)

    def _decoders_hold(self) -> int:
        return len(self._codec.unparsed) + self._decoder.held

    def _send_close(self) -> None:
        super()._send_close()
        code = websocket.PROTOCOL_ERROR if self.violation else websocket.NORMAL_CLOSURE
        super()._write(self._codec.control(websocket.Close(code)))
