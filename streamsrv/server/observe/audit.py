"""The audit log: one JSON line for each start, end and refusal of a session."""

import json
import logging
import os
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from streamsrv.server.builtinflags import as_shown
from streamsrv.server.request import Request
from .ledger import Ending

logger = logging.getLogger(__name__)

MAX_MESSAGE = 1024  # characters
STDOUT = Path("-")

# Every line has all of these fields and those of `_NO_DETAILS`, in this order. `toolbox`,
# `session`, `job`, `candidates` and `handoff` follow only where they are set.
_REQUEST_FIELDS = (
    *("peer", "id", "user", "groups", "identity", "verb", "node", "namespace", "pod", "pod_uid"),
    *("container", "command", "ports", "transport", "protocol"),
)
_NO_DETAILS = {
    "exit_code": None,
    "bytes_in": 0,
    "bytes_out": 0,
    "duration": 0.0,
    "reason": "",
    "message": "",
}


class AuditLine(NamedTuple):
    """One encoded line, and what to call it in the server's log if it is lost."""

    text: bytes
    title: str


def audit_line(request: Request, outcome: str, message: str = "", **details: object) -> AuditLine:
    fields = {name: getattr(request, name) for name in _REQUEST_FIELDS}
    fields["command"] = as_shown(request.command)
    time = audit_time(datetime.now(UTC))
    line = {"time": time, **fields, "outcome": outcome, **_NO_DETAILS, **details}
    line["message"] = message[:MAX_MESSAGE]
    optional = {name: line.pop(name, None) for name in ("toolbox", "session")}
    optional |= {"job": request.job, "candidates": request.candidates}
    optional["handoff"] = request.is_handed_off
    line |= {name: value for name, value in optional.items() if value}
    return AuditLine(json.dumps(line).encode() + b"\n", f"the {outcome} line of {request.id}")


def audit_time(time: datetime) -> str:
    """Two of these compare as their times do."""
    return time.isoformat(timespec="microseconds").replace("+00:00", "Z")


def ending_line(request: Request, ending: Ending) -> AuditLine:
    return audit_line(request, **asdict(ending))


class AuditLog:
    """The audit log's file. Every method may block, or raise `OSError`.

    The file is kept open, so that a server that is out of descriptors can still write to it.
    It is reopened when `path` names another file, so rotation needs no signal.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._fd: int | None = None
        self._torn = False  # whether the file ends in an unfinished line
        if path != STDOUT:
            self._open_current()

    def append(self, line: AuditLine) -> None:
        try:
            self._append(line.text)
        except OSError as error:
            logger.error("cannot write %s to %s: %s", line.title, self.path, error.strerror)
            raise

    def close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)

    def _append(self, line: bytes) -> None:
        if self.path == STDOUT:  # it is shared with other processes, so it is only written to
            with open(1, "wb", closefd=False) as stdout:
                stdout.write(line)
            return
        fd = self._open_current()
        size, was_torn = os.fstat(fd).st_size, self._torn
        line = b"\n" + line if was_torn else line
        try:
            while line:
                line = line[os.write(fd, line) :]
                self._torn = bool(line)
        except OSError:
            with suppress(OSError):  # remove the partial line; a pipe cannot be truncated
                os.ftruncate(fd, size)
                self._torn = was_torn
            raise

    def _open_current(self) -> int:
        with suppress(OSError):
            if self._fd is not None and os.path.samestat(os.fstat(self._fd), self.path.stat()):
                return self._fd
        self.close()
        # Non-blocking, so that a full pipe is an error and not a hung server.
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
        self._fd = fd = os.open(self.path, flags, 0o600)
        size = os.fstat(fd).st_size
        self._torn = size > 0 and os.pread(fd, 1, size - 1) != b"\n"
        return fd
