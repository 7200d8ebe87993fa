"""A child's heartbeat, which also shares the buffer budget among the server's processes."""

from collections.abc import Callable
from contextlib import suppress

import trio

from streamsrv.common.errors import StreamError
from streamsrv.server.observe.ledger import Usage
from streamsrv.server.observe.logqueue import LogQueue
from streamsrv.wire.transport.budget import Budget
from . import messages
from .socket import ControlSocket


async def keep_beating(
    control: ControlSocket, usage: Callable[[], Usage], budget: Budget, log: LogQueue
) -> None:
    """Keep `budget` at what it is now, less what the other processes use."""
    whole = budget.limit
    while True:
        with suppress(StreamError):
            used_by_others = await control.call(messages.Heartbeat(usage(), log.dropped), int)
            budget.limit = max(0, whole - used_by_others)
        await trio.sleep(messages.HEARTBEAT_INTERVAL)
