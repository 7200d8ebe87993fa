"""A worker as a child process: it serves until the supervisor tells it to stop, or is killed."""

import logging
import os
import socket
from collections.abc import Callable

import trio

from streamsrv.common.errors import StreamError
from streamsrv.common.tasks import background
from streamsrv.server.api.grants import Reviewer
from streamsrv.server.api.people import People
from streamsrv.server.control import messages
from streamsrv.server.control.issuer import RemoteIssuer
from streamsrv.server.control.jobs import RemoteJobs
from streamsrv.server.control.runtime import RemoteRuntime
from streamsrv.server.identity.sighting import Sighting
from streamsrv.server.observe.ledger import Usage
from streamsrv.server.request import User
from streamsrv.server.runtime.base import Runtime
from .child import SupervisedChild
from .oversight import oversee
from .worker import open_worker

logger = logging.getLogger(__name__)


class SupervisedWorker(SupervisedChild):
    """Runs a `Worker` on the supervisor's orders. The worker process owns it, and calls `run`."""

    async def run(
        self,
        runtime: Runtime,
        reviewer: Reviewer | None,
        cluster: Reviewer | None,
        descriptors: list[int],
        on_ready: Callable[[], None],
    ) -> None:
        """Takes ownership of `descriptors`, which came with the config.

        `reviewer` decides who may connect. `cluster` is asked about those whom the webhook names.
        """
        settings, owner = self._config.settings, self._config.owner
        self._runtime = runtime
        self._grace = trio.CancelScope()
        self._lock = descriptors.pop(0) if self._config.has_state_lock else None
        async with background() as services:
            await services.start(runtime.run)
            jobs = RemoteJobs(self._control, services)
            shared = self.ledger, owner, RemoteIssuer(self._control), self._budget, jobs
            people = People(settings, self._identify, cluster)
            opening = open_worker(settings, runtime, *shared, people, reviewer)
            async with opening as self._worker, background() as self._orders:
                self._worker.accept([socket.socket(fileno=fd) for fd in descriptors])
                await self._take_orders(on_ready)
                logger.error("the supervisor has gone; ending this worker's sessions")
                self._worker.sessions.stop_admitting()
                await self._stop_listening()
                await self._worker.sessions.fail_all("the server was killed")

    def _usage(self) -> Usage:
        return self._worker.sessions.usage

    async def _handle(self, message: messages.Message) -> object:
        match message:
            case messages.Dismiss() | messages.Follow():
                return await oversee(self._worker.sessions, message)
            case messages.CheckCall(call):
                return await self._worker.check_call(call)
            case messages.PodsChanged() if isinstance(self._runtime, RemoteRuntime):
                self._runtime.note_change()
            case messages.GiveWay(is_on):
                self._worker.gives_way = is_on
            case messages.Retire():
                self._end_with(self._stop_listening, self._worker.retire)
            case messages.StopAdmitting():
                self._worker.sessions.stop_admitting()
                self._end_with(self._stop_listening, lambda: self._worker.shut_down(self._grace))
            case messages.FailSessions():
                self._grace.cancel()
        return None

    async def _stop_listening(self) -> None:
        """Free the port, and then the state folder, for the next server."""
        await self._worker.stop_accepting()
        if (lock := self._lock) is not None:
            self._lock = None
            os.close(lock)

    async def _identify(self, sighting: Sighting) -> list[User]:
        try:
            users: list[User] = await self._control.call(
                messages.IdentifySession(sighting), list[User]
            )
        except StreamError:
            return []
        return users
