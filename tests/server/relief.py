"""Workers in this process that take turns on one listening socket, as they do across a reload."""

import socket

import trio

from streamsrv.observe.ledger import Ledger
from streamsrv.relay.tokens import Tokens
from streamsrv.server.trust import Trust
from streamsrv.server.worker import Resources, open_worker
from streamsrv.tasks import background
from streamsrv.transport.accept import accept_forever

from .clocked import CatRuntime, ClockedServer


class Relief(ClockedServer):
    """A server whose worker can be replaced. With no `clock`, it runs in real time."""

    def __init__(self, folder, clock=None):
        super().__init__(folder)
        self._clock = clock
        self._workers = 0

    @property
    def drained(self):
        return self._workers == 1

    def replace(self):
        async def replace():
            if self._clock:
                await trio.testing.wait_all_tasks_blocked()
            old = self._accepting
            await self._nursery.start(self._work)
            old.cancel()

        trio.from_thread.run(replace, trio_token=self._token.result())

    async def _work(self, task_status):
        self._workers += 1
        async with open_worker(self._settings, self._resources) as worker:
            with trio.CancelScope() as self._accepting:
                task_status.started()
                await accept_forever(self._listener.dup(), worker.connections, worker.https.serve)
            await worker.https.drain()
        self._workers -= 1

    async def _serve(self):
        self.state.mkdir()
        trust = Trust(self._settings, "127.0.0.1")
        self._resources = Resources(CatRuntime(), trust, Ledger(self._settings), Tokens())
        with socket.create_server(("127.0.0.1", 0)) as self._listener:
            trust.write_kubeconfig(self._listener.getsockname()[1])
            async with background() as self._nursery:
                await self._nursery.start(self._work)
                self._token.set_result(trio.lowlevel.current_trio_token())
                await self._stop.wait()
                if self._clock:
                    self._clock.autojump_threshold = 0
