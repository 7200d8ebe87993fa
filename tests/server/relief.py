"""Workers in this process that take turns on one listening socket, as they do across a reload."""

import trio

from streamsrv.common.tasks import background
from streamsrv.server.service.embedded import open_own_worker
from streamsrv.server.service.resources import open_resources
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
        async with open_own_worker(self._resources, CatRuntime()) as worker:
            worker.accept([self._resources.listeners[0].dup()])
            with trio.CancelScope() as self._accepting:
                task_status.started()
                await trio.sleep_forever()
            await worker.retire()
        self._workers -= 1

    async def _serve(self):
        self.state.mkdir()
        async with open_resources(self._settings) as self._resources, background() as self._nursery:
            await self._resources.open_all()
            await self._resources.announce()
            await self._nursery.start(self._work)
            self._token.set_result(trio.lowlevel.current_trio_token())
            await self._stop.wait()
            if self._clock:
                self._clock.autojump_threshold = 0
