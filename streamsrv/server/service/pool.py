"""Keeping worker processes serving: replacing one that dies or freezes, and reloading.

Workers accept from one socket, and the busier ones are told to give way. With a socket for each, a
frozen worker would strand its share of the connections.

A worker gets the state folder's lock and the TLS port as it starts. So a part that comes up late
needs no message of its own: it is a reload of the same code.
"""

import logging

import trio

from streamsrv.common.errors import StreamError, Unavailable
from streamsrv.common.pauses import Pauses
from streamsrv.server.control import messages
from streamsrv.server.identity.sighting import Sighting
from streamsrv.server.observe.metrics import Metrics
from streamsrv.server.request import StreamingCall
from .holderkeeper import HolderKeeper
from .parts import Parts
from .workerhost import WorkerHost
from .workerprocess import WorkerProcess, installed_command

logger = logging.getLogger(__name__)

MAX_GENERATIONS = 32  # each reload leaves the old workers until their sessions end
_FIRST_RETRY, _LONGEST_RETRY = 0.1, 5
_EXIT_TIMEOUT = 15  # after the grace period, for a worker to fail its sessions and hang them up


class WorkerPool:
    """The worker processes and the job holder. The supervisor owns it, and runs `keep_filled`.

    `count` workers are current: they take new connections. Old ones only finish what they have.
    """

    def __init__(
        self, count: int, host: WorkerHost, parts: Parts, metrics: Metrics, nursery: trio.Nursery
    ) -> None:
        self.holder = HolderKeeper()
        self._count = count
        self._host = host
        self._parts = parts
        self._metrics = metrics
        self._nursery = nursery
        self._workers: set[WorkerProcess] = set()
        self._current: list[WorkerProcess] = []
        self._current_have = parts.for_workers
        self._ahead: set[WorkerProcess] = set()  # those told that others have fewer sessions
        self._starting = trio.Lock()
        self._is_stopping = False
        self._changed = parts.changed

    @property
    def release(self) -> str:
        return self._current[0].release if self._current else ""

    def child_pids(self) -> set[int]:
        return {child.pid for child in (*self._workers.copy(), self.holder.process) if child}

    def tell_all(self, notice: messages.Message) -> None:
        for worker in self._workers:
            if worker.was_ready:
                worker.control.notify(notice)

    async def fill(self) -> None:
        """Start the workers that are missing, or that lack a part. Raises `StreamError`."""
        async with self._starting:
            try:
                if self._current_have != self._parts.for_workers:
                    await self._replace_all(self._host.command)
                elif missing := self._count - len(self._current):
                    started = await self._start_workers(missing, self._host.command)
                    self._note_started(self._current + started)
            except StreamError as error:
                if not self._is_stopping and self._parts.must_stay_up:
                    what = "a worker is missing" if self._current else "no worker is serving"
                    self._parts.note("workers", f"{what}: {error}")
                raise

    async def keep_filled(self) -> None:
        pauses = Pauses(_FIRST_RETRY, _LONGEST_RETRY)
        while True:
            while self._is_full():
                await self._changed.wait()
            try:
                await self.fill()
                pauses.reset()
            except StreamError:
                await trio.sleep(pauses.take())

    async def reload(self) -> None:
        """Replace all workers with ones that run the installed code, or raise `StreamError`."""
        async with self._starting:
            limit = MAX_GENERATIONS * self._count
            if len(self._workers) >= limit and self._current:
                raise StreamError(f"{limit} workers still have sessions, which is the limit")
            command = installed_command()
            await self._replace_all(command)
            self._host.command = command
            self.holder.reload()

    async def check_call(self, call: StreamingCall) -> Sighting:
        """While the last worker is being replaced this waits, so the caller must set a deadline."""
        while not self._is_stopping:
            if not (serving := [w for w in self._current if not w.control.closed.is_set()]):
                await self._changed.wait()
                continue
            worker = min(serving, key=lambda worker: worker.silence)  # so not one that has frozen
            try:
                sighting: Sighting = await worker.control.call(messages.CheckCall(call), Sighting)
                return sighting
            except Unavailable:
                if not worker.control.closed.is_set():
                    raise
        raise Unavailable("the server is shutting down")

    async def shut_down(self, grace: trio.CancelScope) -> None:
        self._is_stopping = True
        for worker in self._workers:
            if worker.lifetime.state == "starting":
                worker.kill("was stopped with the server")
            worker.dismiss(messages.StopAdmitting())
        with grace:
            await self._wait_until_no_workers()
            await self.holder.wait_until_idle()
        for worker in self._workers:
            worker.control.notify(messages.FailSessions())
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.holder.shut_down)
            with trio.move_on_after(_EXIT_TIMEOUT):
                await self._wait_until_no_workers()

    def _is_full(self) -> bool:
        return len(self._current) == self._count and self._current_have == self._parts.for_workers

    async def _replace_all(self, command: list[str]) -> None:
        given = self._parts.for_workers
        started = await self._start_workers(self._count, command)
        self._current_have = given
        self._note_started(started)

    def _note_started(self, current: list[WorkerProcess]) -> None:
        self._set_current(current)
        self._parts.note_workers_ready(self._current_have)

    def _set_current(self, workers: list[WorkerProcess]) -> None:
        for worker in self._current:
            if worker not in workers:
                worker.dismiss(messages.Retire())
        self._current = [worker for worker in workers if worker in self._workers]
        self._balance()
        self._changed.notify()

    def _balance(self) -> None:
        """Have the workers that are ahead in sessions leave the next connection to the others."""
        counts = {worker: self._host.count_sessions(worker) for worker in self._current}
        fewest = min(counts.values(), default=0)
        ahead = {worker for worker, count in counts.items() if count > fewest}
        for worker in ahead ^ self._ahead:
            worker.control.notify(messages.GiveWay(worker in ahead))
        self._ahead = ahead

    async def _start_workers(self, count: int, command: list[str]) -> list[WorkerProcess]:
        """All of them or none, so that a reload never leaves two releases taking connections."""
        if self._is_stopping:
            raise Unavailable("the server is shutting down")
        workers: list[WorkerProcess] = []
        try:
            workers.extend(self._spawn_worker(command) for _ in range(count))
            for worker in workers:
                await worker.lifetime.wait_while("starting")
                if worker.lifetime.state == "ended":
                    raise StreamError(f"the worker {worker.failure}")
                logger.info("worker %d is ready", worker.pid)
        except BaseException:
            for worker in workers:
                if worker.lifetime.state == "starting":
                    worker.kill("was stopped, because another could not start")
                worker.dismiss(messages.Retire())
            raise
        return [worker for worker in workers if worker in self._workers]

    def _spawn_worker(self, command: list[str]) -> WorkerProcess:
        try:
            worker = WorkerProcess(command, self._handle)
        except OSError as error:
            raise StreamError(f"the worker could not start: {error.strerror}") from None
        self._workers.add(worker)
        self._metrics.workers.inc()
        self._nursery.start_soon(self._run_worker, worker)
        return worker

    async def _handle(self, worker: WorkerProcess, message: messages.Message) -> object:
        if isinstance(message, messages.ConnectToHolder):
            if self._parts.state_lock is None:
                raise StreamError("jobs need the state folder; see the server's log")
            return await self.holder.connect()
        reply = await self._host.handle(worker, message)
        if self._count > 1 and isinstance(message, messages.Admit | messages.Release):
            self._balance()
        return reply

    async def _run_worker(self, worker: WorkerProcess) -> None:
        try:
            await worker.run()
            if worker.was_ready and worker.failure:
                logger.error("worker %d %s", worker.pid, worker.failure)
            elif worker.was_ready:
                logger.info("worker %d has finished", worker.pid)
            if worker in self._current and not self._is_stopping:
                cause = "frozen" if worker.was_frozen else "died"
                self._metrics.worker_restarts.labels(cause).inc()
        finally:
            self._workers.remove(worker)
            self._set_current(self._current)
            self._metrics.workers.dec()
            with trio.CancelScope(shield=True):
                await self._host.take_back(worker)

    async def _wait_until_no_workers(self) -> None:
        while self._workers:
            await self._changed.wait()
