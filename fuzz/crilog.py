"""Container log files, and the times in them."""

from unittest.mock import patch

from streamsrv.protocols import crilog
from .splitting import cut, decode_both_ways

_LIMIT = 256  # replaces the parser's limit, so that short inputs can exceed it
_BOTH = (b"stdout", b"stderr")
_OPTIONS = [(_BOTH, None, False), (_BOTH, None, True), ((b"stdout",), 1709251199_100000000, True)]

SEEDS = [
    b"2024-02-29T23:59:59.123456789Z stdout F hello\n2024-03-01T00:00:00+01:00 stderr P:x a\n",
    b'{"log":"hello \\u00e9\\n","stream":"stdout","time":"2024-01-01T00:00:00.5Z"}\n',
    b"0001-01-01T00:00:00Z stdout F\n9999-12-31T23:59:59.999999999-00:00 stdout F \xff\n",
    b"2024-01-01T00:00:00Z stdout F " + b"x" * 230 + b"\n",
]


def check(data: bytes) -> None:
    with patch.object(crilog, "MAX_RECORD", _LIMIT):
        records, _ = decode_both_ways(crilog.Decoder, data, _LIMIT)
    for record in records:
        if (time := crilog.parse_time(record.time)) is not None:
            assert crilog.parse_time(crilog.format_time(time)) == time

    for options in _OPTIONS:
        one_by_one = crilog.Renderer(*options)
        expected = b"".join(map(one_by_one.render, crilog.Decoder().receive(data)))
        assert crilog.Renderer(*options).receive(data) == expected
        assert b"".join(map(crilog.Renderer(*options).receive, cut(data))) == expected

    with patch.object(crilog, "MAX_CONTENT", 64):
        file = b"".join(crilog.encode(0, b"stderr", piece) for piece in cut(data))
    written = list(crilog.Decoder().receive(file))
    assert b"".join(record.content for record in written) == data
    assert all(record.stream == b"stderr" and len(record.content) <= 64 for record in written)
