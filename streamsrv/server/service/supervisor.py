"""Keeping worker processes serving: replacing one that dies or freezes, and reloading."""

import logging
import os
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import trio

from streamsrv.common.errors import ConfigError, StreamError, Unavailable
from streamsrv.common.pauses import Pauses
from streamsrv.common.tasks import Notifier, background
from streamsrv.server.control import messages
from streamsrv.server.observe.logqueue import LogQueue
from streamsrv.server.observe.metrics import Metrics
from streamsrv.server.request import StreamingCall
from streamsrv.server.runtime.base import Runtime
from streamsrv.server.settings import Settings
from streamsrv.server.unix.children import as_subreaper, own_children
from .holderkeeper import HolderKeeper
from .lifecycle import Server, open_resources, serving
from .scratch import open_scratch_root
from .systemd import ServiceManager
from .workerhost import WorkerHost
from .workerprocess import WorkerProcess

logger = logging.getLogger(__name__)

MAX_GENERATIONS = 32  # each reload leaves the old workers until their sessions end
_FIRST_RETRY, _LONGEST_RETRY = 0.1, 5
_EXIT_TIMEOUT = 15  # after the grace period, for a worker to fail its sessions and hang them up


class Supervisor:
    """Runs a server whose connections are served by child processes. `streamsrv serve` owns it.

    `count` workers are current: they take new connections. Old ones only finish what they have.
    Set `state_lock` to the state folder's lock, and then enter `serving` once. `reload` may be
    called at any time, also before that.
    """

    def __init__(self, log: LogQueue, service_manager: ServiceManager, count: int) -> None:
        self.state_lock = -1
        self._count = count
        self._log = log
        self._service_manager = service_manager
        self._workers: set[WorkerProcess] = set()
        self._current: list[WorkerProcess] = []
        self._ahead: set[WorkerProcess] = set()  # those told that others have fewer sessions
        self._holder = HolderKeeper()
        self._reload_wanted = False
        self._replacing = trio.CancelScope()
        self._changed = Notifier()

    def reload(self) -> None:
        self._reload_wanted = True
        self._changed.notify()

    @asynccontextmanager
    async def serving(
        self, settings: Settings, options: messages.WorkerOptions, runtime: Runtime | None
    ) -> AsyncIterator[Server]:
        """`runtime` has the local pods, and runs here. Without it, each worker makes its own."""
        async with AsyncExitStack() as stack:  # it unwinds in reverse, so the workers end first
            resources = await stack.enter_async_context(open_resources(settings))
            services = await stack.enter_async_context(background())
            scratch = None
            if runtime:
                await services.start(runtime.run)
                services.start_soon(self._announce_changes, runtime)
            else:
                scratch = await stack.enter_async_context(
                    open_scratch_root(settings.state_dir, settings.disconnect_signal)
                )
                await services.start(self._reap_orphans)
            self._host = WorkerHost(
                resources, self.state_lock, options, self._log, runtime, scratch, services
            )
            self._metrics: Metrics = resources.ledger.metrics
            self._metrics.worker_pids = self._child_pids
            self._nursery = await stack.enter_async_context(background())
            self._nursery.start_soon(self._holder.run, self._host, settings.state_dir)
            try:
                self._current = await self._start_workers(self._count)
            except StreamError as error:
                raise ConfigError(str(error).removeprefix("the worker could not start: ")) from None
            self._nursery.start_soon(self._keep_replacing)
            yield await stack.enter_async_context(
                serving(resources, self, options.runtime.endpoint)
            )

    async def check_call(self, call: StreamingCall) -> None:
        """While the last worker is being replaced this waits, so the caller must set a deadline."""
        while not self._replacing.cancel_called:
            if not (serving := [w for w in self._current if not w.control.closed.is_set()]):
                await self._changed.wait()
                continue
            worker = min(serving, key=lambda worker: worker.silence)  # so not one that has frozen
            try:
                await worker.control.call(messages.CheckCall(call))
                return
            except Unavailable:
                if not worker.control.closed.is_set():
                    raise
        raise Unavailable("the server is shutting down")

    async def shut_down(self, grace: trio.CancelScope) -> None:
        self._replacing.cancel()
        for worker in self._workers:
            if worker.lifetime.state == "starting":
                worker.kill("was stopped with the server")
            worker.dismiss(messages.StopAdmitting())
        with grace:
            await self._wait_until_no_workers()
            await self._holder.wait_until_idle()
        for worker in self._workers:
            worker.control.notify(messages.FailSessions())
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._holder.shut_down)
            with trio.move_on_after(_EXIT_TIMEOUT):
                await self._wait_until_no_workers()

    async def _keep_replacing(self) -> None:
        pauses = Pauses(_FIRST_RETRY, _LONGEST_RETRY)
        with self._replacing:
            while True:
                while len(self._current) == self._count and not self._reload_wanted:
                    await self._changed.wait()
                if self._reload_wanted:
                    await self._reload()
                    continue
                try:
                    started = await self._start_workers(self._count - len(self._current))
                    self._set_current(self._current + started)
                    pauses.reset()
                except StreamError as error:
                    what = "a worker is missing" if self._current else "no worker is serving"
                    logger.error("%s: %s", what, error)
                    with trio.move_on_after(pauses.take()):
                        while not self._reload_wanted:
                            await self._changed.wait()

    async def _reload(self) -> None:
        self._reload_wanted = False
        self._service_manager.reloading()
        try:
            limit = MAX_GENERATIONS * self._count
            if len(self._workers) >= limit and self._current:
                raise StreamError(f"{limit} workers still have sessions, which is the limit")
            self._set_current(await self._start_workers(self._count))
            self._holder.reload()
            level, outcome, status = logging.INFO, "completed", "reloaded"
        except StreamError as error:
            level, outcome, status = logging.ERROR, "failed", f"cannot reload: {error}"
        self._metrics.reloads.labels(outcome).inc()
        logger.log(level, "%s", status)
        self._service_manager.ready(status)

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

    async def _start_workers(self, count: int) -> list[WorkerProcess]:
        """All of them or none, so that a reload never leaves two releases taking connections."""
        workers: list[WorkerProcess] = []
        try:
            workers.extend(self._spawn_worker() for _ in range(count))
            for worker in workers:
                await worker.lifetime.wait_while("starting")
                if worker.lifetime.state == "ended":
                    raise StreamError(f"the worker {worker.failure}")
                logger.info("worker %d is ready", worker.pid)
        except StreamError:
            for worker in workers:
                if worker.lifetime.state == "starting":
                    worker.kill("was stopped, because another could not start")
                worker.dismiss(messages.Retire())
            raise
        return [worker for worker in workers if worker in self._workers]

    def _spawn_worker(self) -> WorkerProcess:
        try:
            worker = WorkerProcess(self._handle)
        except OSError as error:
            raise StreamError(f"the worker could not start: {error.strerror}") from None
        self._workers.add(worker)
        self._metrics.workers.inc()
        self._nursery.start_soon(self._run_worker, worker)
        return worker

    async def _handle(self, worker: WorkerProcess, message: messages.Message) -> object:
        if isinstance(message, messages.ConnectToHolder):
            return await self._holder.connect()
        reply = await self._host.handle(worker, message)
        if self._count > 1 and isinstance(message, messages.Admit | messages.Release):
            self._balance()
        return reply

    def _child_pids(self) -> set[int]:
        return {child.pid for child in (*self._workers.copy(), self._holder.process) if child}

    async def _run_worker(self, worker: WorkerProcess) -> None:
        try:
            await worker.run()
            if worker.was_ready and worker.failure:
                logger.error("worker %d %s", worker.pid, worker.failure)
            elif worker.was_ready:
                logger.info("worker %d has finished", worker.pid)
            if worker in self._current and not self._replacing.cancel_called:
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

    async def _announce_changes(self, runtime: Runtime) -> None:
        while True:
            await runtime.wait_for_change()
            for worker in self._workers:
                if worker.was_ready:
                    worker.control.notify(messages.PodsChanged())

    async def _reap_orphans(self, task_status: trio.TaskStatus[None]) -> None:
        """Adopt the commands of workers that end. Unreaped, they would keep a pod from stopping."""
        with as_subreaper(), trio.open_signal_receiver(signal.SIGCHLD) as exits:
            task_status.started()
            async for _ in exits:
                with suppress(OSError):
                    for pid in own_children() - self._child_pids():
                        os.waitpid(pid, os.WNOHANG)
