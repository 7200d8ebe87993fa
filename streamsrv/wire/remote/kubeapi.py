"""The conventions of the Kubernetes API: queries, JSON objects and watches."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlencode

from streamsrv.common import limits
from streamsrv.common.errors import Refused
from .http import HttpError, Response

Json = dict[str, Any]
Query = Mapping[str, str | int | Sequence[str] | None]

MAX_OBJECT = 64 * limits.MiB


class WatchEvent(NamedTuple):
    """One change to an object."""

    type: str  # ADDED, MODIFIED, DELETED or BOOKMARK
    object: Json


def with_query(path: str, query: Query) -> str:
    # A false parameter is omitted, because some servers read any value as true.
    fields = {
        name: "true" if value is True else value
        for name, value in query.items()
        if value is not None and value is not False
    }
    return f"{path}?{urlencode(fields, doseq=True, errors='surrogateescape')}" if fields else path


async def read_object(response: Response) -> Json:
    """The body of a response. The caller sets the deadline."""
    return _parse_object(await response.read(MAX_OBJECT))


class WatchEvents:
    """The events in the response to a watch. Its one reader sets the deadline."""

    def __init__(self, response: Response) -> None:
        self._response = response
        self._unread = bytearray()

    async def next(self) -> WatchEvent | None:
        """None once the server has ended the watch.

        Raises `Refused` if it ends with an error, such as 410 for a version that is too old.
        """
        while line := await self._next_line():
            try:
                event = _parse_object(line)
            except HttpError:
                raise HttpError("a watch event is cut short, or is not JSON") from None
            match event:
                case {"type": "ERROR", "object": {"code": int(code)} as status}:
                    raise Refused(code, str(status.get("message")))
                case {"type": "ERROR", "object": dict(status)}:
                    raise Refused(500, str(status.get("message")))
                case {"type": str(kind), "object": {"metadata": dict()} as changed}:
                    return WatchEvent(kind, changed)
        return None

    async def _next_line(self) -> bytes:
        """One line with its newline, which only the last can lack. Empty at the end."""
        searched = 0
        while (newline := self._unread.find(b"\n", searched)) < 0:
            searched = len(self._unread)
            if not (data := await self._response.receive_some()):
                break
            if len(self._unread) + len(data) > MAX_OBJECT:
                raise HttpError(f"a watch event is longer than {MAX_OBJECT} bytes")
            self._unread += data
        end = newline + 1 if newline >= 0 else len(self._unread)
        line = bytes(self._unread[:end])
        del self._unread[:end]
        return line


def _parse_object(data: bytes) -> Json:
    with suppress(ValueError):
        if isinstance(parsed := json.loads(data), dict):
            return parsed
    raise HttpError("the answer is not JSON; is this a Kubernetes API server?")
