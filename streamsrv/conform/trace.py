"""What a check last sent, received and waited for, which is shown if it fails."""

from collections import deque
from collections.abc import Callable
from dataclasses import fields

from streamsrv.protocols import spdy, websocket
from .assertions import show

Frame = spdy.Frame | websocket.Event

_MAX_ENTRIES = 12
_MAX_WIDTH = 160


class Trace:
    """The last frames of one attempt, on all its connections. `attempt` owns it.

    Before code waits for the peer, it sets `awaiting` to what it expects, and `so_far` to a
    function that describes what has arrived. If the check times out, these become its failure.
    While a failure would have one likely cause, `hint` names it.
    """

    def __init__(self) -> None:
        self.awaiting = "the check to end"
        self.so_far: Callable[[], str] = str
        self.hint = ""
        self.connections = 0  # how many were opened, which is also the number of the latest
        self._entries: deque[tuple[int, str, Frame | str]] = deque(maxlen=_MAX_ENTRIES)

    def note(self, connection: int, arrow: str, what: Frame | str) -> None:
        """`arrow` is `>` for something sent, and `<` for something received."""
        self._entries.append((connection, arrow, what))

    def lines(self) -> list[str]:
        lines = (f"#{number} {arrow} {describe(what)}" for number, arrow, what in self._entries)
        return [line if len(line) <= _MAX_WIDTH else f"{line[:_MAX_WIDTH]}..." for line in lines]


def describe(frame: Frame | str) -> str:
    match frame:
        case str():
            return frame
        case spdy.Data(stream_id, data, fin):
            flag = " FIN" if fin else ""
            return f"Data stream_id={stream_id}{flag} {len(data)} bytes {show(bytes(data[:40]))}"
        case websocket.Fragment(data, last, text):
            kind = ("Text" if text else "Binary") + ("" if last else " fragment")
            return f"{kind} {len(data)} bytes {show(data[:40])}"
    values = ((field.name, getattr(frame, field.name)) for field in fields(frame))
    shown = (f"{name}={show(value)}" for name, value in values if value is not False)
    return " ".join([type(frame).__name__, *shown])
