"""The `streamsrv serve` process: the order of its start and end, and its operator's calls."""

import logging
import os
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from functools import partial

import trio

from streamsrv import __version__
from streamsrv.common.errors import ConfigError, StreamError
from streamsrv.common.tasks import background
from streamsrv.server.control import messages
from streamsrv.server.control.admin import AdminPeer, beside_relay, in_state_dir, serve_admin
from streamsrv.server.observe.ledger import JOB_VERB
from streamsrv.server.observe.logqueue import LogQueue
from streamsrv.server.runtime.base import Runtime
from streamsrv.server.settings import Settings
from streamsrv.server.unix.blocking import run_blocking
from streamsrv.server.unix.children import as_subreaper, own_children
from .oversight import Oversight
from .parts import Parts
from .pool import WorkerPool
from .resources import Server, open_resources
from .scratch import open_scratch_root
from .systemd import ServiceManager
from .workerhost import WorkerHost

logger = logging.getLogger(__name__)

# How long a server with a relay waits for its other parts, before it goes on without them
_PARTS_TIMEOUT = 3


class Supervisor:
    """Runs a server whose connections are served by child processes. `streamsrv serve` owns it.

    Enter `serving` once. Without a relay, first set `state_lock` to the state folder's lock.
    `reload` may be called at any time, also before that.
    """

    def __init__(self, log: LogQueue, service_manager: ServiceManager, count: int) -> None:
        self.state_lock: int | None = None
        self.grace = trio.CancelScope()  # cancelling it fails the sessions of a shutdown at once
        self._count = count
        self._log = log
        self._service_manager = service_manager
        self._has_started = trio.Event()
        self._kubelet_pids: Callable[[], list[int]] = list

    @asynccontextmanager
    async def serving(
        self, settings: Settings, options: messages.WorkerOptions, runtime: Runtime | None
    ) -> AsyncIterator[Server | None]:
        """`runtime` has the local pods, and runs here. Without it, each worker makes its own.

        With a relay, this yields None if the TLS port is not served yet.
        """
        async with AsyncExitStack() as stack:  # it unwinds in reverse, so the workers end first
            locks = stack.enter_context(ExitStack())
            on_disk = partial(run_blocking, abandon_on_cancel=True)
            self._resources = await stack.enter_async_context(open_resources(settings, on_disk))
            metrics = self._resources.ledger.metrics
            services = await stack.enter_async_context(background())
            scratch = None
            if not runtime:
                opening = open_scratch_root(settings.disconnect_signal)
                scratch = await stack.enter_async_context(opening)
            self._parts = parts = Parts(self._resources, scratch, self.state_lock, locks)
            self._host = WorkerHost(
                self._resources, parts, options, self._log, runtime, scratch, services
            )
            self._oversight = Oversight(self._resources, self._host.pass_on)
            services.start_soon(self._oversight.keep_pruning)
            services.start_soon(self._serve_state_socket)
            children = await stack.enter_async_context(background())
            self._pool = WorkerPool(self._count, self._host, parts, metrics, children)
            metrics.worker_pids = self._pool.child_pids
            if not runtime:
                await services.start(self._reap_orphans)
            children.start_soon(self._keep_holder)
            relay = await stack.enter_async_context(background())
            async with background() as upkeep:
                if settings.cri_listen:
                    await self._start_with_relay(settings.cri_listen, options, relay, upkeep)
                else:
                    await self._start_whole(runtime, services)
                    upkeep.start_soon(self._pool.keep_filled)
                self._has_started.set()
                yield parts.server
            self._resources.stop_listening()
            self.grace.relative_deadline = settings.shutdown_grace
            await self._pool.shut_down(self.grace)

    async def reload(self) -> None:
        """Raises `StreamError` if it has failed, and then nothing has changed."""
        await self._has_started.wait()
        self._service_manager.reloading()
        level, outcome, status = logging.ERROR, "failed", "cannot reload: it was called off"
        try:
            await self._pool.reload()
            level, outcome, status = logging.INFO, "completed", "reloaded"
        except StreamError as error:
            status = f"cannot reload: {error}"
            raise StreamError(status) from None
        finally:
            self._resources.ledger.metrics.reloads.labels(outcome).inc()
            logger.log(level, "%s", status)
            self._service_manager.ready(status)

    async def _start_whole(self, runtime: Runtime | None, services: trio.Nursery) -> None:
        await self._parts.open()
        if runtime:
            await services.start(runtime.run)
            services.start_soon(self._announce_changes, runtime)
        try:
            await self._pool.fill()
        except StreamError as error:
            raise ConfigError(str(error).removeprefix("the worker could not start: ")) from None
        await self._parts.open()  # which now writes the kubeconfig

    async def _start_with_relay(
        self,
        cri_listen: str,
        options: messages.WorkerOptions,
        relay_tasks: trio.Nursery,
        upkeep: trio.Nursery,
    ) -> None:
        """The relay comes first, and nothing that fails or hangs after it can end it."""
        from .relaying import start_relay

        parts, pool = self._parts, self._pool
        endpoint = options.runtime.endpoint
        relay = await start_relay(relay_tasks, self._resources, endpoint, pool.check_call)
        self._kubelet_pids = lambda: relay.kubelet_pids
        await relay_tasks.start(serve_admin, beside_relay(cri_listen), self._answer_operator)
        upkeep.start_soon(parts.keep_open)
        upkeep.start_soon(self._keep_workers)
        with trio.move_on_after(_PARTS_TIMEOUT):
            while not parts.is_settled:
                await parts.changed.wait()

    async def _keep_workers(self) -> None:
        with trio.move_on_after(_PARTS_TIMEOUT):  # or the first workers would soon be replaced
            while self._parts.is_untried("port"):
                await self._parts.changed.wait()
        await self._pool.keep_filled()

    async def _keep_holder(self) -> None:
        while not self._parts.for_workers.state_lock or self._parts.is_untried("workers"):
            await self._parts.changed.wait()
        await self._pool.holder.run(self._host, self._resources.settings.state_dir)

    async def _serve_state_socket(self) -> None:
        while not self._parts.for_workers.state_lock:
            await self._parts.changed.wait()
        try:
            await serve_admin(
                in_state_dir(self._resources.settings.state_dir), self._answer_operator
            )
        except ConfigError as error:
            logger.error("streamsrv sessions will not work: %s", error)

    async def _answer_operator(self, message: messages.Message, peer: AdminPeer) -> object:
        match message:
            case messages.GetStatus():
                return self._status()
            case messages.GetMetrics():
                return await self._host.render_metrics()
            case messages.Reload():
                await self.reload()
                return None
        return await self._oversight.answer(message, peer)

    def _status(self) -> messages.ServerStatus:
        entries = self._resources.ledger.open_entries
        jobs = sum(entry.request.verb == JOB_VERB for entry in entries)
        return messages.ServerStatus(
            pid=os.getpid(),
            control_version=messages.VERSION,
            release=__version__,
            worker_release=self._pool.release,
            faults=self._parts.faults,
            kubelet_pids=self._kubelet_pids(),
            sessions=len(entries) - jobs,
            running_jobs=jobs,
        )

    async def _announce_changes(self, runtime: Runtime) -> None:
        while True:
            await runtime.wait_for_change()
            self._pool.tell_all(messages.PodsChanged())

    async def _reap_orphans(self, task_status: trio.TaskStatus[None]) -> None:
        """Adopt the commands of workers that end. Unreaped, they would keep a pod from stopping."""
        with as_subreaper(), trio.open_signal_receiver(signal.SIGCHLD) as exits:
            task_status.started()
            async for _ in exits:
                with suppress(OSError):
                    for pid in own_children() - self._pool.child_pids():
                        os.waitpid(pid, os.WNOHANG)
