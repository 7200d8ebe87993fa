"""A session's output as text that cannot drive the terminal which shows it. No I/O."""

import re

_LONGEST = 256  # a longer escape sequence is shown as text, so that none can swallow what follows
_LONGEST_LINE = 4096
_STRING = rf"[\]PX^_][^\x07\x1b\n]{{0,{_LONGEST}}}"
_CONTROL = rf"\[[0-?]{{0,{_LONGEST}}}[ -/]{{0,8}}"
_SEQUENCE = re.compile(rf"\x1b(?:{_CONTROL}[@-~]|{_STRING}(?:\x07|\x1b\\)|[ -/]{{0,8}}[0-~])")
_UNFINISHED = re.compile(rf"\x1b(?:{_CONTROL}|{_STRING}\x1b?|[ -/]{{0,8}})\Z")
# All control characters but backspace, tab, LF and CR; those that reorder text; lone surrogates
_UNSAFE = re.compile("[\0-\a\v\f\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class EscapeFilter:
    """Drops escape sequences and control characters, wherever the text was cut into pieces.

    The result is harmless even if a sequence is misread, since it never has an escape character.
    """

    def __init__(self) -> None:
        self._held = ""

    def add(self, text: str) -> str:
        text, self._held = self._held + text, ""
        if unfinished := _UNFINISHED.search(text, max(0, len(text) - 2 * _LONGEST)):
            text, self._held = text[: unfinished.start()], unfinished[0]
        return _UNSAFE.sub("", _SEQUENCE.sub("", text))

    def finish(self) -> str:
        held, self._held = self._held, ""
        return _UNSAFE.sub("", held).replace("\r", "")


class Transcript:
    """Gives whole lines, as they were left after their editing. A lone CR ends a line too."""

    def __init__(self) -> None:
        self._filter = EscapeFilter()
        self._line = ""
        self._is_after_cr = False

    def add(self, text: str) -> str:
        # As input, DEL is what the backspace key sends.
        if not (text := self._filter.add(text.replace("\x7f", "\b"))):
            return ""
        was_after_cr, self._is_after_cr = self._is_after_cr, text.endswith("\r")
        text = re.sub(r"\r+\n?", "\n", text.removeprefix("\n") if was_after_cr else text)
        text = _without_backspaces(self._line + text)
        end = text.rfind("\n") + 1
        end = len(text) if len(text) - end > _LONGEST_LINE else end
        self._line = text[end:]
        return text[:end]

    def finish(self) -> str:
        line, self._line = _without_backspaces(self._line + self._filter.finish()), ""
        return line and f"{line}\n"


def _without_backspaces(text: str) -> str:
    if "\b" not in text:
        return text
    kept: list[str] = []
    for character in text:
        if character != "\b":
            kept.append(character)
        elif kept and kept[-1] != "\n":
            kept.pop()
    return "".join(kept)
