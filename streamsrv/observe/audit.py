"""The audit log: one JSON line for each start, end and refusal of a session."""

import json
import os
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

# Every line has every field.
_NO_DETAILS = {
    "exit_code": None,
    "bytes_in": 0,
    "bytes_out": 0,
    "duration": 0.0,
    "reason": "",
    "message": "",
}


@dataclass(slots=True)
class Entry:
    """Who asked for what. It is filled in as a request is understood."""

    peer: str
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    user: str = ""
    groups: Sequence[str] = ()
    verb: str = ""
    namespace: str = ""
    pod: str = ""
    container: str = ""
    command: Sequence[str] = ()
    ports: Sequence[int] = ()
    transport: str = "http"
    protocol: str = ""


class AuditLog:
    """Follows `path` through rotation, with no signal. Every method may raise `OSError`.

    The file is kept open, so that a server that is out of descriptors can still say so here.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._fd: int | None = None
        self._torn = False  # it ends in half a line
        self._current()

    def write(self, entry: Entry, outcome: str, **details: object) -> None:
        fields = {name: getattr(entry, name) for name in Entry.__slots__}
        time = datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
        line = {"time": time, **fields, "outcome": outcome, **_NO_DETAILS, **details}
        self._append(json.dumps(line).encode() + b"\n")

    def close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)

    def _append(self, line: bytes) -> None:
        fd = self._current()
        size, was_torn = os.fstat(fd).st_size, self._torn
        line = b"\n" + line if was_torn else line
        try:
            while line:
                line = line[os.write(fd, line) :]
                self._torn = bool(line)
        except OSError:
            with suppress(OSError):  # a pipe takes nothing back
                os.ftruncate(fd, size)
                self._torn = was_torn
            raise

    def _current(self) -> int:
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
