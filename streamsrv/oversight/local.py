"""Answering a query from the server on this machine.

The files are read here and not by the server, whose relay must not wait for a search.
"""

import json
import socket
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path

import trio

from streamsrv.common import limits
from streamsrv.common.errors import ConfigError, NotFound
from streamsrv.server.control import messages
from streamsrv.server.control.admin import open_admin
from streamsrv.server.control.socket import ControlSocket
from streamsrv.server.observe.audit import audit_time
from streamsrv.server.observe.casts import is_session_id, recording_path
from .query import SessionQuery
from .search import search

Write = Callable[[bytes], Awaitable[None]]

_KILL_TIMEOUT = 30
_READ_SIZE = 256 * limits.KiB
_LISTED = (
    *("id", "user", "groups", "identity", "verb", "node", "namespace", "pod", "pod_uid"),
    *("container", "command", "ports", "job", "candidates"),
)


async def ask_server(admin_socket: Path, query: SessionQuery, write: Write, mark: str = "") -> None:
    """Raises `NotFound` if the query's id is not known here."""
    async with open_admin(admin_socket) as admin:
        if query.action == "watch":
            await _watch(admin, messages.WatchSession(query.id, mark=mark), write)
        elif query.action in ("list", "kill"):
            kill = messages.KillSessions(query.id, query.user, mark=mark)
            call = kill if query.action == "kill" else messages.ListSessions(mark=mark)
            listed = await admin.call(call, list[messages.ListedSession], _KILL_TIMEOUT)
            await write(b"".join(map(_as_line, listed)))
        else:
            files = await admin.call(messages.GetFiles(), messages.ObservedFiles)
            if query.action == "replay":
                await _copy_recording(files, query.id, write)
            else:
                for lines in search(files, query):
                    await write(lines)


async def _watch(admin: ControlSocket, call: messages.WatchSession, write: Write) -> None:
    _, [descriptor] = await admin.call_for_descriptors(call)
    with trio.socket.from_stdlib_socket(socket.socket(fileno=descriptor)) as sock:
        while data := await sock.recv(_READ_SIZE):
            await write(data)


async def _copy_recording(files: messages.ObservedFiles, session_id: str, write: Write) -> None:
    if not files.record_dir:
        raise ConfigError("the server records nothing; it needs --record-dir")
    path = recording_path(files.record_dir, session_id)
    if not (is_session_id(session_id) and path.exists()):
        raise NotFound(f"there is no recording with the id {session_id}")
    with path.open("rb") as file:
        while data := file.read(_READ_SIZE):
            await write(data)


def _as_line(listed: messages.ListedSession) -> bytes:
    fields = {name: getattr(listed.request, name) for name in _LISTED}
    fields["started"] = audit_time(datetime.now(UTC) - timedelta(seconds=listed.age))
    fields |= {"age": listed.age, "bytes_in": listed.bytes_in, "bytes_out": listed.bytes_out}
    return json.dumps(fields).encode() + b"\n"
