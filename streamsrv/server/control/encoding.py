"""The control socket's format: one line of JSON for each call, notice or reply.

The standard library writes the JSON, because a command may hold bytes that are not UTF-8.
"""

import json
from pathlib import Path
from typing import Any

import msgspec

from streamsrv.common import errors
from streamsrv.common.errors import Refused, StreamError
from . import messages
from .messages import Message


class RaisedError(msgspec.Struct):
    """A `StreamError` or an `OSError` that a call has raised."""

    kind: str
    text: str
    number: int | None = None  # an HTTP status, or an errno

    @classmethod
    def of(cls, error: StreamError | OSError) -> "RaisedError":
        if isinstance(error, OSError):
            return cls("OSError", error.strerror or str(error), error.errno)
        if isinstance(error, Refused):
            return cls("Refused", str(error), error.status)
        return cls(type(error).__name__, str(error))

    def as_error(self) -> Exception:
        if self.kind == "OSError":
            return OSError(self.number, self.text) if self.number else OSError(self.text)
        if self.kind == "Refused":
            return Refused(self.number or 500, self.text)
        kind: type[StreamError] = getattr(errors, self.kind, StreamError)
        return kind(self.text)


class Envelope(msgspec.Struct, omit_defaults=True):
    """One line. A notice has a `type`, a reply has an `id`, and a call has both."""

    type: str = ""
    id: int = 0
    body: Any = None
    failure: RaisedError | None = None
    descriptors: int = 0  # how many are sent with the line's first byte

    @property
    def message(self) -> Message | None:
        """None if only a later release knows of it."""
        kind = getattr(messages, self.type, None)
        return self.body_as(kind) if kind else None

    def body_as(self, kind: Any) -> Any:
        return msgspec.convert(self.body, kind, dec_hook=lambda _, path: Path(path))

    def encode(self) -> bytes:
        return json.dumps(msgspec.to_builtins(self, enc_hook=str)).encode() + b"\n"

    @classmethod
    def decode(cls, line: bytes | bytearray) -> "Envelope":
        return msgspec.convert(json.loads(line), cls)
