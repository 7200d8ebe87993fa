"""The server's side of `streamsrv sessions`: listing, watching and ending sessions and jobs."""

import logging
import pwd
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import trio

from streamsrv.common.errors import NotFound, StreamError, Unsupported
from streamsrv.common.tasks import first_error
from streamsrv.server.builtinflags import as_shown
from streamsrv.server.control import messages
from streamsrv.server.control.admin import AdminPeer
from streamsrv.server.control.socket import WithDescriptors
from streamsrv.server.observe.audit import STDOUT
from streamsrv.server.observe.pruning import Pruner
from streamsrv.server.observe.refusals import cut
from streamsrv.server.observe.serverledger import LedgerEntry
from streamsrv.server.request import Request
from streamsrv.server.unix.blocking import run_blocking
from .resources import Resources

logger = logging.getLogger(__name__)

_WITHOUT_OUTPUT = "portforward", "logs"

# Makes a call to whoever has its session or job
PassOn = Callable[[messages.Dismiss | messages.Follow], Awaitable[object]]


class Overseen(Protocol):
    """A worker's sessions, or the job table. Both methods raise `NotFound`."""

    async def dismiss(self, session_id: str, why: str, /) -> None: ...

    def follow(self, session_id: str, /) -> int: ...


async def oversee(overseen: Overseen, call: messages.Dismiss | messages.Follow) -> object:
    if isinstance(call, messages.Follow):
        return WithDescriptors(None, [overseen.follow(call.session_id)])
    await overseen.dismiss(call.session_id, call.why)
    return None


class Oversight:
    """Answers an operator from the ledger. The server owns it, and runs `keep_pruning`."""

    def __init__(self, resources: Resources, pass_on: PassOn) -> None:
        self._settings = resources.settings
        self._ledger = resources.ledger
        self._pass_on = pass_on

    async def keep_pruning(self) -> None:
        settings = self._settings
        limits = settings.record_retention, settings.record_total
        if settings.record_dir and any(limits):
            pruner = Pruner(settings.record_dir, *limits, self._ledger.holds, self._dismiss)
            self._ledger.on_admit = pruner.note
            await pruner.run()

    async def answer(self, message: messages.Message, peer: AdminPeer) -> object:
        if isinstance(message, messages.GetFiles):
            log, folder = self._settings.audit_log, self._settings.record_dir
            paths = map(_absolute, (None if log == STDOUT else log, folder))
            return messages.ObservedFiles(self._ledger.node, *paths)
        if not isinstance(message, messages.OversightCall):
            raise Unsupported(f"{type(message).__name__} is no operator's call here")
        entries, own = self._ledger.open_entries, None
        if mark := message.mark:
            own = next((each for each in entries if mark in each.request.command[-1:]), None)
            entries = [entry for entry in entries if entry is not own]
        if isinstance(message, messages.ListSessions):
            return [*map(_listed, entries)]
        operator = own.request if own else await _local_operator(peer)
        if isinstance(message, messages.WatchSession):
            return await self._watch(_with_id(entries, message.session_id).request, operator)
        assert isinstance(message, messages.KillSessions)
        if message.user:
            entries = [
                e for e in entries if message.user in (e.request.user, *e.request.candidates)
            ]
        else:
            entries = [_with_id(entries, message.session_id)]
        with first_error():
            async with trio.open_nursery() as nursery:
                for entry in entries:
                    nursery.start_soon(self._kill, entry.request, operator)
        return [*map(_listed, entries)]

    async def _watch(self, session: Request, operator: Request) -> object:
        if session.verb in _WITHOUT_OUTPUT:
            raise StreamError(f"{session.id} is a {session.verb}, which has no command to watch")
        await self._ledger.record_operator(_acting(operator, "watch-session", session), session.id)
        return await self._pass_on(messages.Follow(session.id))

    async def _kill(self, session: Request, operator: Request) -> None:
        """A full disk must not keep an operator from ending a session."""
        acting = _acting(operator, "kill-session", session)
        logger.warning("%s ends the %s %s", operator.user, session.verb, session.id)
        with suppress(StreamError):
            await self._ledger.record_operator(acting, session.id)
        with trio.CancelScope(shield=True), suppress(NotFound):
            await self._dismiss(session.id, "an operator has killed it")

    async def _dismiss(self, session_id: str, why: str) -> None:
        await self._pass_on(messages.Dismiss(session_id, f"the session was ended: {why}"))


def _with_id(entries: list[LedgerEntry], session_id: str) -> LedgerEntry:
    if not (entry := next((each for each in entries if each.request.id == session_id), None)):
        raise NotFound(f"no open session or running job has the id {session_id}")
    return entry


def _listed(entry: LedgerEntry) -> messages.ListedSession:
    request = cut(replace(entry.request, command=as_shown(entry.request.command)))
    age = round(trio.current_time() - entry.began, 3)
    return messages.ListedSession(request, age, entry.bytes_in, entry.bytes_out)


async def _local_operator(peer: AdminPeer) -> Request:
    name = str(peer.uid)
    with suppress(KeyError):
        name = (await run_blocking(lambda: pwd.getpwuid(peer.uid))).pw_name
    return Request(f"pid {peer.pid}", user=f"unix:{name}")


def _acting(operator: Request, verb: str, session: Request) -> Request:
    """The operator's user, and the session's pod."""
    who = "peer", "user", "groups", "identity", "candidates"
    where = "node", "namespace", "pod", "pod_uid", "container", "job"
    fields = {name: getattr(operator, name) for name in who}
    fields |= {name: getattr(session, name) for name in where}
    return Request(verb=verb, transport="unix", **fields)


def _absolute(path: Path | None) -> Path | None:
    return path and path.absolute()
