"""The supervisor's side of the job holder: starting one when it is needed, and never two."""

import logging
from pathlib import Path

import trio

from streamsrv.common.errors import StreamError, Unavailable
from streamsrv.common.tasks import Notifier
from streamsrv.server.control import messages
from streamsrv.server.control.socket import WithDescriptors
from streamsrv.server.jobs.store import has_stored_jobs
from streamsrv.server.unix.disk import on_job_disk
from .workerhost import WorkerHost
from .workerprocess import WorkerProcess

logger = logging.getLogger(__name__)

_RESTART_PAUSE = 5
_EXIT_TIMEOUT = 12  # for the holder to hang up its jobs, and store their results


class HolderKeeper:
    """Owns the job holder's process. The supervisor owns it, and runs `run` in a task.

    A server that has no jobs runs no holder. One that has stored jobs does, so that they expire.
    """

    def __init__(self) -> None:
        self.process: WorkerProcess | None = None
        self._is_wanted = False
        self._is_stopping = False
        self._changed = Notifier()

    async def run(self, host: WorkerHost, state_dir: Path) -> None:
        pause = 0
        while not self._is_stopping:
            has_jobs = await on_job_disk(has_stored_jobs, state_dir)
            with trio.move_on_after(pause if has_jobs else float("inf")):
                while not self._is_wanted:
                    await self._changed.wait()
            if not self._is_stopping:
                await self._run_holder(host)
            pause = _RESTART_PAUSE

    async def connect(self) -> WithDescriptors:
        """A socket to the holder, for a worker."""
        while not self._is_stopping:
            if not (holder := self.process):
                self._is_wanted = True
                self._changed.notify()
                await self._changed.wait()
                if not self.process and not self._is_wanted:
                    raise Unavailable("the job holder cannot start; see the server's log")
                continue
            await holder.lifetime.wait_while("starting")
            if not holder.was_ready:
                raise StreamError(f"the job holder {holder.failure}")
            try:
                return await holder.control.call_for_descriptors(messages.ConnectToHolder())
            except Unavailable:
                while self.process is holder:
                    await self._changed.wait()
        raise Unavailable("the server is shutting down")

    def reload(self) -> None:
        """A holder cannot hand its commands over, so it is replaced only once none is running."""
        if (holder := self.process) and holder.was_ready:
            holder.dismiss(messages.Retire())

    async def wait_until_idle(self) -> None:
        """For a shutdown: return once no job is running, and start no holder again."""
        self._is_stopping = True
        if holder := self.process:
            await holder.lifetime.wait_while("starting")
            holder.dismiss(messages.Retire())
            await holder.lifetime.wait_until("ended")

    async def shut_down(self) -> None:
        self._is_stopping = True
        if holder := self.process:
            if holder.lifetime.state == "starting":
                holder.kill("was stopped with the server")
            holder.dismiss(messages.StopAdmitting())
        with trio.move_on_after(_EXIT_TIMEOUT):
            while self.process:
                await self._changed.wait()

    async def _run_holder(self, host: WorkerHost) -> None:
        try:
            self.process = holder = WorkerProcess(host.command, host.handle, "holder")
        except OSError as error:
            logger.error("the job holder could not start: %s", error.strerror)
            return
        finally:
            self._is_wanted = False
            self._changed.notify()
        try:
            await holder.run()
            if holder.failure and not self._is_stopping:
                logger.error("the job holder %d %s", holder.pid, holder.failure)
        finally:
            with trio.CancelScope(shield=True):
                await host.take_back(holder)
            self.process = None
            self._changed.notify()
