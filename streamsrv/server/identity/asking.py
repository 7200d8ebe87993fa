"""A node's way to the webhook's replicas.

The API server calls each replica, and asking changes nothing in one, so they share nothing. Behind
one Service each would see a part, and one that is down would leave every session unnamed.
"""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import h11
import msgspec
import trio

from streamsrv.common import limits
from streamsrv.common.cache import LruCache
from streamsrv.common.errors import StreamError, Unavailable
from streamsrv.common.tasks import background
from streamsrv.server.request import User
from streamsrv.server.unix.blocking import run_blocking
from streamsrv.wire.kubeconfig.loading import load_contexts
from streamsrv.wire.remote.http import Endpoint, HttpLink, send_request
from .matching import NotePool, match
from .notes import FRESH, LIFETIME, QUESTION_PATH, Answer, Question, proxy_key
from .sighting import Sighting

logger = logging.getLogger(__name__)

TIMEOUT = 1  # for each replica
_RELOAD_INTERVAL = 2
_IDLE_LINKS = 4
_LINK_LIFETIME = limits.KEEP_ALIVE_TIMEOUT / 2  # when idle; later, the webhook may have closed it
_MAX_ANSWER = 4 * limits.MiB


class _Replica:
    """One replica, and the idle links to it. `Identities` owns it, and calls `close`."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = replace(endpoint, proxy=None)
        self._idle: list[tuple[HttpLink, float]] = []
        self._is_closed = False

    async def ask(self, question: Question) -> Answer:
        """Raises `StreamError`, also if the answer is incomplete."""
        with self._endpoint.waiting(TIMEOUT):
            while self._idle:
                link, since = self._idle.pop()
                if trio.current_time() - since > _LINK_LIFETIME:
                    link.close()
                    continue
                try:
                    return await self._ask_on(link, question)
                except (trio.BrokenResourceError, h11.RemoteProtocolError):
                    pass  # the link had broken while it was idle
            return await self._ask_on(await self._endpoint.connect(), question)

    def close(self) -> None:
        self._is_closed = True
        while self._idle:
            self._idle.pop()[0].close()

    async def _ask_on(self, link: HttpLink, question: Question) -> Answer:
        endpoint, body = self._endpoint, msgspec.json.encode(question)
        try:
            response = await send_request(link, endpoint, "POST", QUESTION_PATH, (), body)
            if response.status != 200:
                raise await response.refusal()
            answer = msgspec.json.decode(await response.read(_MAX_ANSWER), type=Answer)
        except BaseException as error:
            link.close()
            if isinstance(error, msgspec.DecodeError):
                raise StreamError(f"{endpoint.authority} is no streamsrv webhook") from None
            raise
        if self._is_closed or len(self._idle) >= _IDLE_LINKS:
            link.close()
        else:
            self._idle.append((link, trio.current_time()))
        if not answer.is_complete:
            raise Unavailable(f"{endpoint.authority} may have missed a request just now")
        return answer


@dataclass
class _Lookup:
    """One session's pools. Once it is `done` and `is_complete`, they have that session's note."""

    own: NotePool
    proxied: NotePool
    done: trio.Event = field(default_factory=trio.Event)
    is_complete: bool = False


class Identities:
    """Tells who has asked for each session. `open_identities` owns it, and a server has one.

    The API server calls every replica for every request, so any one of them can answer.
    """

    def __init__(self, kubeconfig: Path, nursery: trio.Nursery) -> None:
        self._kubeconfig = kubeconfig
        self._nursery = nursery
        self._expected: LruCache[_Lookup] = LruCache()
        self._content: bytes | None = None
        self._replicas: list[_Replica] = []  # the one that last answered comes first
        self._pools: LruCache[NotePool] = LruCache()
        self._began = trio.current_time()
        self._fault = ""

    def expect(self, sighting: Sighting) -> None:
        """Ask now, while the kubelet is still on its way to the session's URL."""
        self._expected.put(sighting.id, self._look_up(sighting), FRESH)

    async def identify(self, sighting: Sighting) -> list[User]:
        """The users of whom one has asked for this session. Empty if that cannot be known."""
        lookup = self._expected.get(sighting.id) or self._look_up(sighting)
        await lookup.done.wait()
        now = trio.current_time()
        if lookup.is_complete:
            return match(now, lookup.own, lookup.proxied, sighting.container)
        lookup.own.miss(now)
        lookup.proxied.miss(now)
        return []

    def _look_up(self, sighting: Sighting) -> _Lookup:
        async def fill() -> None:
            cursors = {key: pool.cursor for key, pool in pools.items()}
            answer, now = (
                await self._ask(Question(sighting.namespace, cursors)),
                trio.current_time(),
            )
            lookup.is_complete = answer is not None and all(
                pool.add(now, cursors[key], answer.replica, answer.notes.get(key, []))
                for key, pool in pools.items()
            )
            lookup.done.set()

        keys = sighting.key, proxy_key(sighting.namespace, sighting.pod)
        pools = {key: self._pool(key) for key in keys}
        lookup = _Lookup(pools[keys[0]], pools[keys[1]])
        self._nursery.start_soon(fill)
        return lookup

    def close(self) -> None:
        while self._replicas:
            self._replicas.pop().close()

    def _pool(self, key: str) -> NotePool:
        if (pool := self._pools.get(key)) is None:
            pool = NotePool(self._began)
        self._pools.put(key, pool, LIFETIME)
        return pool

    async def _ask(self, question: Question) -> Answer | None:
        faults = []
        for replica in self._replicas.copy():
            try:
                answer = await replica.ask(question)
            except StreamError as error:
                faults.append(str(error))
                continue
            self._replicas.sort(key=lambda each: each is not replica)
            self._report("")
            return answer
        if faults:
            self._report("; ".join(faults))
        return None

    async def _keep_loaded(self) -> None:
        while True:
            await trio.sleep(_RELOAD_INTERVAL)
            try:
                await self._load()
            except StreamError as error:
                if not self._replicas:
                    self._report(str(error))

    async def _load(self) -> None:
        read = partial(_read_if_changed, self._kubeconfig, self._content)
        if changed := await run_blocking(read, abandon_on_cancel=True):
            self.close()
            self._content, self._replicas = changed[0], [*map(_Replica, changed[1])]

    def _report(self, fault: str) -> None:
        if fault and fault != self._fault:
            logger.error("sessions have no identity: %s", fault)
        elif self._fault and not fault:
            logger.info("the identity webhook answers again")
        self._fault = fault


def _read_if_changed(path: Path, known: bytes | None) -> tuple[bytes, list[Endpoint]] | None:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise StreamError(f"cannot read {path}: {error.strerror}") from None
    if content == known:
        return None
    return content, [context.endpoint() for context in load_contexts(path)]


@asynccontextmanager
async def open_identities(kubeconfig: Path, *, may_come_later: bool) -> AsyncIterator[Identities]:
    """Unless it `may_come_later`, a kubeconfig that cannot be loaded raises `StreamError`."""
    async with background() as nursery:
        with closing(Identities(kubeconfig, nursery)) as identities:
            try:
                with trio.move_on_after(TIMEOUT):
                    await identities._load()
            except StreamError as error:
                if not may_come_later:
                    raise
                identities._report(str(error))
            nursery.start_soon(identities._keep_loaded)
            yield identities
