"""What the two sides of an exec under test have in common."""

from streamsrv.protocols.remotecommand import SPDY_VERSIONS, V1, WEBSOCKET_VERSIONS, Stream
from .assertions import Skip
from .traced import TracedConnection, TracedSpdy, TracedWebSocket


class TracedCommand:
    """The streams of one exec or attach on a `TracedConnection`, which its caller owns."""

    def __init__(self, connection: TracedConnection) -> None:
        self.connection = connection
        self.until = connection.until
        if self.is_spdy:
            self.version = SPDY_VERSIONS[connection.protocol or V1]
        else:
            self.version = WEBSOCKET_VERSIONS[connection.protocol]
        self.numbers: dict[Stream, int] = {}  # SPDY stream ids or WebSocket channel numbers

    @property
    def is_spdy(self) -> bool:
        return isinstance(self.connection, TracedSpdy)

    @property
    def spdy(self) -> TracedSpdy:
        assert isinstance(self.connection, TracedSpdy)
        return self.connection

    @property
    def websocket(self) -> TracedWebSocket:
        assert isinstance(self.connection, TracedWebSocket)
        return self.connection

    def need_end_of_stdin(self) -> None:
        if not (self.is_spdy or self.version.framing.close_signal):
            raise Skip(f"{self.connection.protocol} cannot tell of the end of stdin")
