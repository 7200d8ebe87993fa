"""Showing a recording or a live session to the operator."""

import codecs
from collections.abc import Awaitable, Callable

import trio

from streamsrv.client.lines import Unread
from streamsrv.server.observe.casts import parse_line
from .plaintext import EscapeFilter, Transcript

LONGEST_PAUSE = 2

Show = Callable[[str], Awaitable[None]]


class LiveView:
    """Shows a watched session's output as it comes. Call `finish` at its end."""

    def __init__(self, show: Show) -> None:
        self._show = show
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._filter = EscapeFilter()

    async def write(self, data: bytes) -> None:
        await self._show(self._filter.add(self._decoder.decode(data)))

    async def finish(self) -> None:
        await self._show(self._filter.finish() + self._decoder.decode(b"", final=True))


class Player:
    """Shows a recording's file, which comes in pieces. Call `finish` at its end.

    With a `speed`, a terminal's session is played in time. All else is printed as lines.
    """

    def __init__(self, show: Show, speed: float | None) -> None:
        self._show = show
        self._speed = speed
        self._unread = Unread()
        self._has_terminal = True
        self._time = 0.0
        self._filter = EscapeFilter()
        self._transcripts = {"i": Transcript(), "o": Transcript()}

    async def write(self, data: bytes) -> None:
        self._unread.add(data)
        texts = []
        while line := self._unread.take_line():
            match parse_line(line):
                case {"terminal": False}:
                    self._has_terminal, self._speed = False, None
                case [float() | int() as time, "o", str(text)] if self._speed:
                    await trio.sleep(min(max(0, time - self._time), LONGEST_PAUSE) / self._speed)
                    self._time = time
                    await self._show(self._filter.add(text))
                case [_, "m", str(text)]:
                    texts += [self._unfinished_lines(), Transcript().add(f"[streamsrv: {text}]\n")]
                case [_, "o", str(text)]:
                    texts.append(self._transcripts["o"].add(text))
                case [_, "i", str(text)] if not self._has_terminal:  # or else it has an echo
                    texts.append(_as_input(self._transcripts["i"].add(text)))
        await self._show("".join(texts))

    async def finish(self) -> None:
        await self.write(b"")
        await self._show(self._filter.finish() + self._unfinished_lines())

    def _unfinished_lines(self) -> str:
        return _as_input(self._transcripts["i"].finish()) + self._transcripts["o"].finish()


def _as_input(lines: str) -> str:
    return "".join(f"stdin> {line}\n" for line in lines.removesuffix("\n").split("\n") if lines)
