"""The audit log: one JSON line for each start, end and refusal of a session."""

import json
import os
import stat
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path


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
    """The file is opened for each line, so rotating it needs no signal."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._append(b"")

    def write(self, entry: Entry, outcome: str, **details: object) -> None:
        """Raises `OSError`."""
        fields = {name: getattr(entry, name) for name in Entry.__slots__}
        time = datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
        line = {"time": time, **fields, "outcome": outcome, "exit_code": None}
        line |= {"bytes_in": 0, "bytes_out": 0, "duration": 0.0, **details}
        self._append(json.dumps(line).encode() + b"\n")

    def _append(self, line: bytes) -> None:
        # Non-blocking, so that a full pipe is an error and not a hung server.
        fd = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
        try:
            status = os.fstat(fd)
            is_file = stat.S_ISREG(status.st_mode)
            if line and is_file and status.st_size and os.pread(fd, 1, status.st_size - 1) != b"\n":
                line = b"\n" + line  # a crash left half a line
            try:
                while line:
                    line = line[os.write(fd, line) :]
            except OSError:
                with suppress(OSError):
                    os.ftruncate(fd, status.st_size)
                raise
        finally:
            os.close(fd)
