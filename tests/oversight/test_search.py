"""Searching files as servers and logrotate leave them."""

import gzip
import json
import os
import shutil
import uuid
from datetime import UTC, datetime

from hypothesis import given
from hypothesis import strategies as st

from streamsrv.oversight import search as searching
from streamsrv.oversight.plaintext import EscapeFilter, Transcript
from streamsrv.oversight.query import SessionQuery
from streamsrv.server.control.messages import ObservedFiles
from streamsrv.server.observe.audit import audit_line
from streamsrv.server.request import Request
from tests.formats.stored import FIXTURES
from tests.server.observing import json_lines


def search(log, casts=None, **query):
    found = searching.search(ObservedFiles("node", log, casts), SessionQuery("search", **query))
    return [json.loads(line) for line in b"".join(found).splitlines()]


def lines(user, *outcomes, **fields):
    request = Request(user=user, verb="exec", namespace="shop", pod="db", **fields)
    return b"".join(audit_line(request, outcome).text for outcome in outcomes)


def test_the_lines_of_format_1_are_found():
    stored = json_lines(FIXTURES / "audit-1.jsonl")
    ends = [line for line in stored if line["outcome"] not in ("started", "refused")]
    assert ends and search(FIXTURES / "audit-1.jsonl") == ends


def test_rotated_files_cut_lines_and_sessions_with_no_end(tmp_path):
    log = tmp_path / "a[1].jsonl"
    start, end = lines("rotated", "started", "completed").splitlines(keepends=True)
    (old := tmp_path / "a[1].jsonl.2.gz").write_bytes(gzip.compress(lines("old", "failed") + start))
    os.utime(old, (1, 1))
    odd = lines("odd", "completed", command=["\udcff"], candidates=["alice", "bob"])
    log.write_bytes(
        lines("lost", "started")
        + b'{"time": "cut\n'
        + end
        + odd
        + lines("no", "refused")
        + end[:-9]
    )
    assert [(line["user"], line["outcome"]) for line in search(log)] == [
        ("old", "failed"),
        ("rotated", "completed"),
        ("odd", "completed"),
        ("lost", "started"),
    ]
    assert [line["user"] for line in search(log, user="bob", pod="shop/db")] == ["odd"]
    assert search(log, pod="other/db") == search(log, since=datetime.now(UTC).timestamp()) == []


def test_sessions_with_no_end_are_not_all_held(tmp_path, monkeypatch):
    monkeypatch.setattr(searching, "_MAX_UNENDED", 1000)
    (log := tmp_path / "log").write_bytes(
        b"".join(lines("a", "started") for _ in range(9)) + lines("b", "failed")
    )
    users = "".join(line["user"] for line in search(log))
    assert (users.count("a"), users.index("b") >= 7) == (9, True)


def test_text_is_found_as_it_was_typed_and_with_no_audit_log(tmp_path):
    shutil.copyfile(FIXTURES / "recording-1.cast", path := tmp_path / f"{uuid.uuid4()}.cast")
    with path.open("a") as file:
        for key in "\r\n\x1b[", "1mrm", " -rg", "\b\x1b[K", "f":
            file.write(json.dumps([9.0, "o", key]) + "\n")
    [found] = search(None, tmp_path, text="rm -rf", user="streamsrv-client", pod="sleeper")
    assert (found["id"], found["command"][0]) == (path.stem, "sh")
    assert search(None, tmp_path, text="rm -rg") == []


PIECES = st.lists(st.sampled_from([*"\x1b[]P\\\a;1m\r\n\bab\x9b\x90\u202e\0", "\x1b]0;", "\x1b["]))


@given(st.lists(PIECES.map("".join)))
def test_no_control_character_gets_through(pieces):
    for kind, allowed in (EscapeFilter(), "\r\n\b"), (Transcript(), "\n"):
        text = "".join(map(kind.add, pieces)) + kind.finish()
        assert all(character.isprintable() or character in allowed for character in text)


def test_a_sequence_that_never_ends_hides_nothing():
    for opening in "\x1b]0;", "\x1bP":
        transcript = Transcript()
        assert "rm x\n" in transcript.add(opening) + transcript.add("rm x\n")
