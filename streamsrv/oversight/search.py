"""Finding past sessions in the audit log and the recordings, a line at a time. It blocks."""

import glob
import gzip
import json
import os
import shlex
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import msgspec

from streamsrv.common import limits
from streamsrv.common.errors import ConfigError, StreamError
from streamsrv.server.control.messages import ObservedFiles
from streamsrv.server.observe import casts
from streamsrv.server.observe.audit import audit_time
from streamsrv.server.observe.ledger import JOB_VERB, SESSION_VERBS
from .plaintext import Transcript
from .query import SessionQuery

_BATCH = 1000  # lines that are read between two chances to stop
_MAX_UNENDED = 32 * limits.MiB  # past this, the oldest session is given by its first line
_VERBS = frozenset([*SESSION_VERBS, JOB_VERB])


class _Searched(msgspec.Struct):
    """What a search needs of an audit line, whichever release has written it."""

    id: str = ""
    time: str = ""
    outcome: str = ""
    verb: str = ""
    user: str = ""
    namespace: str = ""
    pod: str = ""
    candidates: tuple[str, ...] = ()
    command: tuple[str, ...] = ()


class _Found(NamedTuple):
    """An audit line."""

    fields: _Searched
    line: bytes


_decode = msgspec.json.Decoder(_Searched).decode


def search(files: ObservedFiles, query: SessionQuery) -> Iterator[bytes]:
    """The last audit line of each session that matches, in batches. A batch may be empty."""
    if not (files.audit_log or files.record_dir):
        raise ConfigError("the server has no --record-dir, and no file as its --audit-log")
    lines = _audit_lines(files.audit_log, query.since) if files.audit_log else _as_audited(files)
    since = audit_time(datetime.fromtimestamp(query.since, UTC))
    results = (
        found.line
        if found and found.fields.time >= since and _has_text(found.fields, query.text, files)
        else b""
        for found in _last_lines(lines, query)
    )
    while batch := list(islice(results, _BATCH)):
        yield b"".join(batch)


def _last_lines(lines: Iterator[bytes], query: SessionQuery) -> Iterator[_Found | None]:
    """One for each session of the query's user and pod, and None for each line that gives none."""
    unended: OrderedDict[str, bytes] = OrderedDict()
    held = 0
    for line in lines:
        fields = _parse(line)
        if not (fields and _is_wanted(fields, query)):
            yield None
            continue
        held -= len(unended.pop(fields.id, b""))
        if fields.outcome != "started":
            yield _Found(fields, line)
            continue
        unended[fields.id] = line
        held += len(line)
        while held > _MAX_UNENDED:
            held -= len(oldest := unended.popitem(last=False)[1])
            yield _Found(_parse(oldest) or fields, oldest)
    for line in unended.values():
        yield _Found(_parse(line) or _Searched(), line)


def _parse(line: bytes) -> _Searched | None:
    """None for a line that a crash has cut short."""
    try:
        return _decode(line) if line.endswith(b"\n") else None
    except (msgspec.MsgspecError, UnicodeError):
        with suppress(msgspec.MsgspecError):  # a command may hold bytes that are not UTF-8
            return msgspec.convert(casts.parse_line(line), _Searched)
    return None


def _is_wanted(fields: _Searched, query: SessionQuery) -> bool:
    user, pod = query.user, query.pod
    return (
        (not user or user == fields.user or user in fields.candidates)
        and (not pod or pod in (fields.pod, f"{fields.namespace}/{fields.pod}"))
        and fields.verb in _VERBS
        and fields.outcome != "refused"
    )


def _has_text(fields: _Searched, text: str, files: ObservedFiles) -> bool:
    if not text or text in " ".join(fields.command):
        return True
    path = f"{files.record_dir}/{fields.id}.cast"
    if not (files.record_dir and os.access(path, os.F_OK) and casts.is_session_id(fields.id)):
        return False
    transcripts = {"i": Transcript(), "o": Transcript()}
    tails = dict.fromkeys(transcripts, "")  # the text may begin in one event and end in a later one

    def is_found(kind: str, more: str) -> bool:
        seen = tails[kind] + more
        tails[kind] = seen[-len(text) :]
        return text in seen

    with suppress(FileNotFoundError), open(path, "rb") as file:
        for event in map(casts.parse_line, file):
            match event:
                case [_, "i" | "o" as kind, str(data)]:
                    if is_found(kind, transcripts[kind].add(data)):
                        return True
        return any(is_found(kind, each.finish()) for kind, each in transcripts.items())
    return False


def _audit_lines(path: Path, since: float) -> Iterator[bytes]:
    """Those of the rotated files beside it too, such as `audit.jsonl.1.gz`, oldest first."""
    rotated = path.parent.glob(f"{glob.escape(path.name)}[.-]*")
    times = {each: each.stat().st_mtime for each in rotated if each.is_file()}
    kept = sorted((each for each in times if times[each] >= since), key=times.__getitem__)
    for each in [*kept, *[path] * path.is_file()]:
        try:
            with gzip.open(each) if each.suffix == ".gz" else each.open("rb") as file:
                yield from file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise StreamError(f"{each} is damaged: {error}") from None


def _as_audited(files: ObservedFiles) -> Iterator[bytes]:
    """Without an audit log, a line for each recording, of what its header says."""
    assert files.record_dir
    for session_id, entry in casts.stored_recordings(files.record_dir):
        with suppress(FileNotFoundError), open(entry, "rb") as file:
            header = casts.parse_line(file.readline()) or {}
            time = audit_time(datetime.fromtimestamp(entry.stat().st_mtime, UTC))
            fields = {"time": time, "id": session_id, "node": files.node, "outcome": ""}
            fields |= {
                name: header[name]
                for name in ("groups", "identity", "candidates")
                if name in header
            }
            command = {"command": shlex.split(header.get("command", ""))}
            yield (
                json.dumps(fields | casts.read_title(entry.path)._asdict() | command).encode()
                + b"\n"
            )
