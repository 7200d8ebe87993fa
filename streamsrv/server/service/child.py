"""What a worker process and the job holder have in common as children of the supervisor."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from streamsrv.common.errors import StreamError
from streamsrv.server.control import messages
from streamsrv.server.control.ledger import RemoteLedger
from streamsrv.server.control.socket import ControlSocket
from streamsrv.server.observe.ledger import Usage
from streamsrv.server.observe.logqueue import LogQueue
from streamsrv.wire.transport.budget import Budget


class SupervisedChild(ABC):
    """Sends the supervisor heartbeats, and takes its orders. The child's process owns it."""

    _orders: trio.Nursery  # a subclass opens it for `_take_orders`; cancelling it ends the child

    def __init__(
        self, control: ControlSocket, config: messages.WorkerConfig, log: LogQueue
    ) -> None:
        self.ledger = RemoteLedger(control, config.settings.audit_log)
        self._control = control
        self._config = config
        self._log = log
        self._budget = Budget(config.settings.buffer_budget)

    @abstractmethod
    def _usage(self) -> Usage: ...

    @abstractmethod
    async def _handle(self, message: messages.Message) -> object: ...

    async def _take_orders(self, on_ready: Callable[[], None]) -> None:
        """Returns only if the supervisor has gone."""
        self._orders.start_soon(self._keep_beating)
        self._control.on_message = self._handle
        on_ready()
        self._control.notify(messages.Ready())
        await self._control.closed.wait()

    async def _keep_beating(self) -> None:
        """Each reply shares out the buffer budget: ours is what the other processes leave."""
        whole = self._budget.limit
        while True:
            with suppress(StreamError):
                heartbeat = messages.Heartbeat(self._usage(), self._log.dropped)
                used_by_others = await self._control.call(heartbeat, int)
                self._budget.limit = max(0, whole - used_by_others)
            await trio.sleep(messages.HEARTBEAT_INTERVAL)

    def _end_with(self, *steps: Callable[[], Awaitable[None]]) -> None:
        async def end() -> None:
            for step in steps:
                await step()
            self._orders.cancel_scope.cancel()

        with suppress(RuntimeError):  # the nursery is closed: an earlier order has ended the child
            self._orders.start_soon(end)
