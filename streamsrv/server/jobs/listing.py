"""The output of `streamsrv:jobs`."""

import json
import shlex
from collections.abc import Sequence
from datetime import datetime

from streamsrv.server.jobs.calls import JobStatus

_HEADINGS = "NAME", "STATE", "EXIT", "STARTED", "FINISHED", "STDOUT", "STDERR", "COMMAND"
_COMMAND_WIDTH = 60


def as_json(jobs: Sequence[JobStatus]) -> str:
    return json.dumps([_fields(job) for job in jobs]) + "\n"


def as_table(jobs: Sequence[JobStatus]) -> str:
    rows = [_HEADINGS, *map(_row, jobs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "".join("   ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows)


def _fields(job: JobStatus) -> dict[str, object]:
    return {
        "name": job.name,
        "state": job.state,
        "command": job.command,
        "user": job.user,
        "groups": job.groups,
        "identity": job.identity,
        **({"candidates": job.starters} if job.identity == "ambiguous" else {}),
        "tty": job.tty,
        "started": _time(job.started, "microseconds"),
        "finished": job.finished and _time(job.finished, "microseconds"),
        "exit_code": job.exit_code,
        "message": job.message,
        "blocked": job.blocked,
        "stdin_bytes": job.stdin_bytes,
        "stdout_bytes": job.stdout_bytes,
        "stderr_bytes": job.stderr_bytes,
        "kept_bytes": job.kept_bytes,
    }


def _row(job: JobStatus) -> Sequence[str]:
    # The command is another user's text, and must not control the reader's terminal.
    command = shlex.join(job.command)
    shown = "".join(c if c.isprintable() else "?" for c in command[:_COMMAND_WIDTH])
    return (
        job.name,
        job.state + (" (spool full)" if job.blocked else ""),
        "-" if job.exit_code is None else str(job.exit_code),
        _time(job.started, "seconds"),
        _time(job.finished, "seconds") if job.finished else "-",
        str(job.stdout_bytes),
        str(job.stderr_bytes),
        shown + ("..." if len(command) > _COMMAND_WIDTH else ""),
    )


def _time(time: datetime, precision: str) -> str:
    return time.isoformat(timespec=precision).replace("+00:00", "Z")
