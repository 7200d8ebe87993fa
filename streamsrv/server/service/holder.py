"""The job holder: the child process that runs the jobs, so that they outlive any worker.

A worker may be killed, and the supervisor must carry no tenant's data, so neither can hold them.
"""

import logging
from collections.abc import Callable

import trio

from streamsrv.common.errors import Unavailable
from streamsrv.common.tasks import background
from streamsrv.server.control import messages
from streamsrv.server.control.jobs import accept_worker
from streamsrv.server.jobs.table import open_job_table
from streamsrv.server.observe.ledger import Usage
from streamsrv.server.runtime.base import Runtime
from .child import SupervisedChild
from .oversight import oversee

logger = logging.getLogger(__name__)


class JobHolder(SupervisedChild):
    """Runs the job table on the supervisor's orders. The holder's process owns it, and calls `run`.

    It faces no client: only workers talk to it. It keeps the state folder's lock, which comes with
    the config, until it exits, so that no next server reads records that it is still writing.
    """

    async def run(self, runtime: Runtime, on_ready: Callable[[], None]) -> None:
        async with background() as services:
            await services.start(runtime.run)
            opening = open_job_table(self._config.settings, runtime, self.ledger, self._budget)
            async with opening as self._table, background() as self._orders:
                await self._take_orders(on_ready)
                logger.error("the supervisor has gone; ending the jobs")
                await self._table.fail_all("the server was killed")

    def _usage(self) -> Usage:
        tasks = trio.lowlevel.current_statistics().tasks_living
        return Usage(tasks, self._budget.used, self._table.spool_bytes)

    async def _handle(self, message: messages.Message) -> object:
        match message:
            case messages.ConnectToHolder():
                if self._orders.cancel_scope.cancel_called:
                    raise Unavailable("the job holder is exiting")
                return accept_worker(self._table, self._orders)
            case messages.Dismiss() | messages.Follow():
                return await oversee(self._table, message)
            case messages.Retire():
                self._end_with(self._table.wait_until_idle)
            case messages.StopAdmitting():
                self._end_with(lambda: self._table.fail_all("the server has shut down"))
        return None
