"""Auditing refusals, so that neither a long request nor a flood of them can fill the disk."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import trio

from streamsrv.server.builtinflags import as_shown
from streamsrv.server.request import Request
from .audit import audit_line
from .auditqueue import AuditQueue

WINDOW = 10
LINES_PER_WINDOW = 100  # for each user and reason, so that a flood does not hide other refusals
_MAX_COMMAND = 512  # characters
_MAX_KINDS = 100  # of user and reason in one window; further users count as one


class RefusalAudit:
    """Writes a line for each refusal, or one for many when they come too fast.

    The ledger owns it, and runs `keep_summarising`.
    """

    def __init__(self, audit: AuditQueue, on_this_node: Callable[[Request], Request]) -> None:
        self._audit = audit
        self._on_this_node = on_this_node
        self._seen: Counter[tuple[str, str]] = Counter()
        self._omitted: Counter[tuple[str, str]] = Counter()

    def record(self, request: Request, reason: str, message: str) -> None:
        kind = request.user, reason
        if kind not in self._seen and len(self._seen) >= _MAX_KINDS:
            kind = "", reason
        self._seen[kind] += 1
        if self._seen[kind] > LINES_PER_WINDOW or self._audit.is_full:
            self._omitted[kind] += 1
        else:
            self._write(cut(request), reason, message)

    async def keep_summarising(self) -> None:
        try:
            while True:
                await trio.sleep(WINDOW)
                if not self._audit.is_full:
                    self._summarise()
        finally:
            self._summarise()

    def _write(self, request: Request, reason: str, message: str) -> None:
        self._audit.add(audit_line(self._on_this_node(request), "refused", message, reason=reason))

    def _summarise(self) -> None:
        for (user, reason), count in self._omitted.items():
            self._write(Request(user=user), reason, f"[summary: {count} more refusals]")
        self._seen.clear()
        self._omitted.clear()


def cut(request: Request, most: int = _MAX_COMMAND) -> Request:
    """Shorten a long command, and add a word that says so. Cutting again changes nothing."""
    if _size(request.command) > most:
        request = replace(request, command=as_shown(request.command))
    if (size := _size(request.command)) <= most:
        return request
    mark = f"[cut: the command had {size} characters]"
    kept, room = [], most - _size([mark])
    for word in request.command:
        if room <= 1:
            break
        kept.append(word[: room - 1])
        room -= _size(kept[-1:])
    return replace(request, command=[*kept, mark])


def _size(command: Sequence[str]) -> int:
    return sum(map(len, command)) + len(command)
