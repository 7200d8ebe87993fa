"""Container log files: `<time> <stream> <P or F> <content>` lines, or Docker's JSON lines."""

import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from .errors import LimitExceeded

MAX_CONTENT = 16 * 1024  # bytes in a record that we write; a longer line takes several records
MAX_RECORD = 4 * 1024 * 1024  # bytes in a record that we read

_TIME = rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[+-]\d\d:\d\d)"
_TIMESTAMP = re.compile(_TIME)
_RECORD = re.compile(rb"(\d{4}-\S+) (stdout|stderr) ([^ :]*)[^ ]* ?(.*)", re.DOTALL)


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


def _check_size(line: bytes) -> None:
    if len(line) > MAX_RECORD:
        raise LimitExceeded(f"log record over {MAX_RECORD} bytes")
