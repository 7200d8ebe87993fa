"""Keeping what a command holds, in the server and in its pipes, within the buffer budget."""

from functools import partial

import trio

from streamsrv.common.process import Process
from streamsrv.server.unix.pipes import DEFAULT_CAPACITY, GROWN_CAPACITY, Pipe, PipeReader
from streamsrv.wire.transport.budget import Account, Budget
from streamsrv.wire.transport.channel import Channel

_SHRINK_INTERVAL = 1


class CommandBuffers(Account):
    """One command's account. Its pump adds the pieces that it is copying."""

    def adopt(self, process: Process, nursery: trio.Nursery) -> None:
        """Put the streams of `process` on the budget. `nursery` must end before the account."""
        if not (budget := self.budget):
            return
        for stream in process.stdin, process.stdout, process.stderr:
            if isinstance(stream, Channel):  # the command is behind the runtime's streaming URL
                stream.charge_connection_to(budget)
            if isinstance(stream, Pipe):
                self.adopt_pipe(stream, nursery)

    def adopt_pipe(self, pipe: Pipe, nursery: trio.Nursery) -> None:
        if budget := self.budget:
            pipe.on_busy = partial(self._grow, pipe, budget, nursery)
            if isinstance(pipe, PipeReader):
                pipe.read_size = budget.read_size

    def _grow(self, pipe: Pipe, budget: Budget, nursery: trio.Nursery) -> None:
        """A large pipe only adds speed, so it must leave half of the budget free."""
        if budget.fits(GROWN_CAPACITY + budget.limit // 2) and pipe.resize(GROWN_CAPACITY):
            self.add(GROWN_CAPACITY)
            nursery.start_soon(self._shrink_soon, pipe)

    async def _shrink_soon(self, pipe: Pipe) -> None:
        """Take the memory back as soon as the pipe is nearly empty. A busy one grows again."""
        while pipe.capacity > DEFAULT_CAPACITY:
            await trio.sleep(_SHRINK_INTERVAL)
            pipe.resize(DEFAULT_CAPACITY)
        self.add(-GROWN_CAPACITY)
