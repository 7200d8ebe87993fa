"""Container log files: `<time> <stream> <P or F> <content>` lines, or Docker's JSON lines."""

import json
import re
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from .errors import LimitExceeded

MAX_CONTENT = 16 * 1024  # bytes in a record that we write; a longer line takes several records
MAX_RECORD = 4 * 1024 * 1024  # bytes in a record that we read

_TIME = rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[+-]\d\d:\d\d)"
_TIMESTAMP = re.compile(_TIME)
_RECORD = re.compile(rb"(\d{4}-\S+) (stdout|stderr) ([^ :]*)[^ ]* ?(.*)", re.DOTALL)
# These match records as runtimes write them, each with the newline before it.
_USUAL_RECORD = re.compile(rb"\n" + _TIME + rb" (stdout|stderr) ([FP]) (.*)")
_SECOND = re.compile(rb"\n([0-9T:-]{19})(?:\.\d+)?(Z|[+-]\d\d:\d\d) ")
_START_OF_FULL_RECORD = re.compile(rb"\n\d{4}-\S+ std(?:out|err) F ")


class Record(NamedTuple):
    """One entry of a log file: a line of a container's output, or a part of one."""

    time: bytes  # left as text, since most readers never look at it
    stream: bytes
    content: bytes  # ends with a newline unless the line continues in a later record


def parse_time(text: bytes) -> int | None:
    """RFC 3339 to Unix nanoseconds; `datetime` alone would cut off the last three digits."""
    if not (found := _TIMESTAMP.fullmatch(text)):
        return None
    try:
        moment = datetime.fromisoformat((found[1] + found[3]).decode()).astimezone(UTC)
    except (ValueError, OverflowError):
        return None
    return int(moment.timestamp()) * 10**9 + int((found[2] or b"").ljust(9, b"0"))


def format_time(nanoseconds: int) -> bytes:
    seconds, fraction = divmod(nanoseconds, 10**9)
    moment = datetime.fromtimestamp(seconds, UTC).isoformat().removesuffix("+00:00")
    return b"%s.%09dZ" % (moment.encode(), fraction)


def encode(nanoseconds: int, stream: bytes, data: bytes) -> bytes:
    """Records for `data`, which need not end at the end of a line."""
    prefix = b"%s %s " % (format_time(nanoseconds), stream)
    full, partial = prefix + b"F ", prefix + b"P "
    records = []
    # No line within a piece can be too long, so one `replace` makes all the records of the piece.
    start = 0
    while piece := data[start : start + MAX_CONTENT]:
        if end := piece.rfind(b"\n") + 1:
            records += [full, piece[: end - 1].replace(b"\n", b"\n" + full), b"\n"]
        else:
            records += [partial, piece, b"\n"]
        start += end or len(piece)
    return b"".join(records)


def parse_record(line: bytes) -> Record | None:
    """Parse one line, given without its newline. None if it is not a valid record."""
    if found := _RECORD.fullmatch(line):
        time, stream, tag, content = found.groups()
        return Record(time, stream, content if tag == b"P" else content + b"\n")
    try:
        fields = json.loads(line)
        return Record(*(fields[key].encode() for key in ("time", "stream", "log")))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


class Decoder:
    """Turns the bytes of one log file into records, skipping lines that are not valid."""

    def __init__(self) -> None:
        self._unfinished = b""

    def receive(self, data: bytes) -> Iterator[Record]:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        for line in lines:
            _check_size(line)
            if record := parse_record(line):
                yield record
        _check_size(self._unfinished)


class Renderer:
    """Turns the bytes of a log into the text that a client asked for, many records at a time."""

    def __init__(self, streams: Collection[bytes], since: int | None, timestamps: bool) -> None:
        self._streams = streams
        self._since = since
        self._timestamps = timestamps
        self._reads_times = timestamps or since is not None
        self._only_strips = not self._reads_times and {b"stdout", b"stderr"} <= {*streams}
        self._skipping = since is not None  # skipping ends at a block near that time
        self._unfinished = b""
        self._at_line_start = True

    def receive(self, data: bytes) -> bytes:
        block, newline, self._unfinished = (self._unfinished + data).rpartition(b"\n")
        _check_size(self._unfinished)
        if not newline:
            return b""
        if len(block) <= MAX_RECORD:
            marked = b"\n" + block
            lines = marked.count(b"\n")
            if self._skipping:
                self._skipping = self._is_all_too_old(marked, lines)
                if self._skipping:
                    return b""
            if self._only_strips:
                text, count = _START_OF_FULL_RECORD.subn(b"\n", marked)
                if count == lines:
                    return text[1:] + b"\n"
            if len(records := _USUAL_RECORD.findall(marked)) == lines:
                return self._render_usual(records)
        return b"".join(map(self.render, Decoder().receive(block + b"\n")))

    def render(self, record: Record) -> bytes:
        """One record of any kind. `receive` gives the same text, but faster."""
        if record.stream not in self._streams:
            return b""
        if not self._reads_times:
            return record.content
        time = parse_time(record.time)
        if time is None or (self._since is not None and time < self._since):
            return b""
        stamped = self._timestamps and self._at_line_start
        self._at_line_start = record.content.endswith(b"\n")
        return format_time(time) + b" " + record.content if stamped else record.content

    def _is_all_too_old(self, marked: bytes, lines: int) -> bool:
        seconds = _SECOND.findall(marked)
        return len(seconds) == lines and all(
            (parse_time(second + zone) or 0) + 10**9 <= (self._since or 0)
            for second, zone in set(seconds)
        )

    def _render_usual(self, records: list[tuple[bytes, ...]]) -> bytes:
        """Parses and formats each second once, however many records it has."""
        parts: list[bytes] = []
        last_second = last_zone = stamp = b""
        start: int | None = None
        for second, fraction, zone, stream, tag, content in records:
            if stream not in self._streams:
                continue
            if self._reads_times:
                if second != last_second or zone != last_zone:
                    last_second, last_zone, start = second, zone, parse_time(second + zone)
                    stamp = format_time(start or 0).removesuffix(b"000000000Z")
                if start is None:
                    continue
                fraction = fraction.ljust(9, b"0")
                if self._since is not None and start + int(fraction) < self._since:
                    continue
                if self._timestamps and self._at_line_start:
                    parts += (stamp, fraction, b"Z ")
            self._at_line_start = is_full = tag == b"F"
            parts += (content, b"\n" if is_full else b"")
        return b"".join(parts)


def count_full_records(block: bytes) -> int | None:
    """The number of records in `block`, which lacks its last newline, if each ends a line."""
    count = len(_START_OF_FULL_RECORD.findall(b"\n" + block))
    return count if count == block.count(b"\n") + 1 else None


def _check_size(line: bytes) -> None:
    if len(line) > MAX_RECORD:
        raise LimitExceeded(f"log record over {MAX_RECORD} bytes")
