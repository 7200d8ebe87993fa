"""The built-in commands. Words are separated by NUL, and the first is a verb."""

import os

from streamsrv.server.jobs import verbs

SEEDS = [
    b"run\0--job=a\0--env\0A=b\0--timeout=1m30s\0--user=a:1\0--overflow=drop\0--\0sh\0-c",
    b"attach\0--stdout-offset=12\0a",
    b"handoff\0--\0streamsrv:run\0--\0id",
    b"kill\0--signal\x0015\0a",
]


def check(data: bytes) -> None:
    verb = verbs.parse(os.fsdecode(b"streamsrv:" + data).split("\0"))
    assert verb is not None
    if isinstance(verb, verbs.Mistake):
        assert verb.message.isprintable() and len(verb.message) < 300
    else:
        assert "/" not in verb.job
