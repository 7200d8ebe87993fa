import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamsrv.protocols import crilog
from streamsrv.protocols.crilog import Record
from streamsrv.protocols.errors import LimitExceeded
from .splits import decode, splits

TIME = b"2024-02-29T23:59:59.123456789Z"
OUTPUT = st.lists(st.binary(max_size=4) | st.sampled_from([b"\n", b"\r\n", b" "]), max_size=5)


@given(st.lists(OUTPUT.map(b"".join), max_size=2))
def test_output_survives_any_split(writes):
    for pieces in splits(b"".join(crilog.encode(1, b"stdout", data) for data in writes)):
        records = decode(crilog.Decoder(), pieces)
        assert b"".join(record.content for record in records) == b"".join(writes)


@pytest.mark.parametrize("extra", [-1, 0, 1, crilog.MAX_CONTENT])
def test_a_long_line_takes_several_records(extra):
    data = b"a\n" + b"\xff" * (crilog.MAX_CONTENT + extra) + b"\nb"
    records = decode(crilog.Decoder(), [crilog.encode(1, b"stderr", data)])
    assert b"".join(record.content for record in records) == data
    assert max(len(record.content) for record in records) <= crilog.MAX_CONTENT


@pytest.mark.parametrize(
    ("line", "content"),
    [
        (TIME + b" stdout F  a b", b" a b\n"),
        (TIME + b" stdout P:more a", b"a"),
        (TIME + b" stdout F", b"\n"),
        (b'{"log":"\\u00e9\\n","stream":"stdout","time":"%s"}' % TIME, "é\n".encode()),
    ],
)
def test_records_are_read(line, content):
    assert crilog.parse_record(line) == Record(TIME, b"stdout", content)


@pytest.mark.parametrize("line", [b"", b"text", b"[]", b"{}", b"[" * 5000, TIME + b" stdin F a"])
def test_what_is_no_record_is_skipped(line):
    assert decode(crilog.Decoder(), [line + b"\n"]) == []


@given(st.integers(-(10**19), 10**20))
def test_times_survive_to_the_nanosecond(time):
    assert crilog.parse_time(crilog.format_time(time)) == time


def test_times_are_read():
    assert crilog.parse_time(TIME) == 1709251199_123456789
    assert crilog.parse_time(b"1970-01-01T01:00:00.5+01:00") == 500_000_000
    assert crilog.parse_time(b"2023-02-29T00:00:00Z") is None
    assert crilog.parse_time(b"0001-01-01T00:00:00+01:00") is None


def test_the_record_limit_does_not_depend_on_where_a_read_ends(monkeypatch):
    """Found by fuzzing: a record that ended within one read passed at any size."""
    monkeypatch.setattr(crilog, "MAX_RECORD", 50)
    for pieces in splits(TIME + b" stdout F ok\n" + TIME + b" stdout F far too long a line\n"):
        decoder, contents = crilog.Decoder(), []
        with pytest.raises(LimitExceeded):
            for piece in pieces:
                for record in decoder.receive(piece):
                    contents.append(record.content)
        assert contents == [b"ok\n"]


USUAL_RECORD = st.builds(
    lambda *parts: b"%s%s%s %s %s %s\n" % parts,
    st.sampled_from([b"2024-02-29T23:59:58", b"2024-02-29T23:59:59", b"2023-02-29T00:00:00"]),
    st.sampled_from([b"", b".1", b".123456789"]),
    st.sampled_from([b"Z", b"+00:00", b"-01:30"]),
    st.sampled_from([b"stdout", b"stderr"]),
    st.sampled_from([b"F", b"F", b"F", b"P"]),
    st.sampled_from([b"", b"a b", b"\r\xff", TIME + b" stdout F quoted"]),
)
ODD_RECORD = st.sampled_from(
    [b"\n", TIME + b" stdout F\n", b'{"log":"j\\n","stream":"stdout","time":"%s"}\n' % TIME]
)


@given(
    st.lists(USUAL_RECORD, max_size=6) | st.lists(USUAL_RECORD | ODD_RECORD, max_size=6),
    st.sampled_from([(b"stdout", b"stderr"), (b"stderr",)]),
    st.sampled_from([None, crilog.parse_time(TIME)]),
    st.booleans(),
    st.integers(0, 200),
)
def test_a_block_is_rendered_as_its_records_are(records, streams, since, timestamps, cut):
    log = b"".join(records)
    one_by_one, by_block = (crilog.Renderer(streams, since, timestamps) for _ in range(2))
    expected = b"".join(map(one_by_one.render, crilog.Decoder().receive(log)))
    assert by_block.receive(log[:cut]) + by_block.receive(log[cut:]) == expected
