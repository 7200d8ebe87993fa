"""The job table across a control socket: a worker's end, and the job holder's."""

import math
import os
import socket
from contextlib import closing
from typing import Any

import trio

from streamsrv.common.errors import Unavailable
from streamsrv.server.jobs import calls
from streamsrv.server.jobs.calls import R
from streamsrv.server.jobs.table import JobTable
from streamsrv.server.unix.pipes import PipeWriter
from . import messages
from .socket import ControlSocket, WithDescriptors

_CONNECT_TIMEOUT = 70  # longer than the supervisor gives a holder to start
_TRIES = 3


class RemoteJobs:
    """A worker's way to the job holder, which it asks the supervisor for when it first needs one.

    The worker process owns it, and `nursery` with it. A holder may exit at any time, or be killed.
    A call that it leaves unanswered is made again to the next, which knows what became of each job.
    """

    def __init__(self, supervisor: ControlSocket, nursery: trio.Nursery) -> None:
        self._supervisor = supervisor
        self._nursery = nursery
        self._holder: ControlSocket | None = None
        self._connecting = trio.Lock()

    async def call(self, call: calls.TableCall[R]) -> R:
        reply: R = (await self._call(call)).value
        return reply

    async def open_input(self, call: calls.OpenInput) -> tuple[calls.InputState, PipeWriter | None]:
        state, descriptors = await self._call(call)
        return state, PipeWriter(descriptors[0]) if descriptors else None

    async def _call(self, call: Any) -> WithDescriptors:
        # No deadline is needed, since the supervisor kills a holder that freezes.
        message = messages.CallJobTable(call)
        for _ in range(_TRIES):
            holder = await self._connect()
            try:
                return await holder.call_for_descriptors(message, call.reply, math.inf)
            except Unavailable:
                if not holder.closed.is_set():
                    raise
        raise Unavailable("the job holder keeps stopping; see the server's log")

    async def _connect(self) -> ControlSocket:
        if not self._holder or self._holder.closed.is_set():
            async with self._connecting:
                if not self._holder or self._holder.closed.is_set():
                    _, [descriptor] = await self._supervisor.call_for_descriptors(
                        messages.ConnectToHolder(), timeout=_CONNECT_TIMEOUT
                    )
                    sock = socket.socket(fileno=descriptor)
                    self._holder = ControlSocket(sock, "the job holder")
                    self._nursery.start_soon(self._holder.run)
        return self._holder


def accept_worker(table: JobTable, nursery: trio.Nursery) -> WithDescriptors:
    """Serve `table` on a new socket, until the worker that gets its other end closes that."""

    async def answer(message: messages.Message) -> object:
        assert isinstance(message, messages.CallJobTable)
        if isinstance(message.call, calls.OpenInput):
            state, pipe = await table.open_input(message.call)
            if not pipe:
                return state
            with closing(pipe):
                return WithDescriptors(state, [os.dup(pipe.fileno())])
        call: calls.TableCall[Any] = message.call
        return await table.call(call)

    ours, theirs = socket.socketpair()
    nursery.start_soon(ControlSocket(ours, "a worker", answer).run)
    return WithDescriptors(None, [theirs.detach()])
