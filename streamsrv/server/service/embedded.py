"""`open_server`: a whole server in the caller's process, with one worker and no helpers."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio

from streamsrv.common.errors import NotFound
from streamsrv.common.tasks import background
from streamsrv.server.api.people import People
from streamsrv.server.control import messages
from streamsrv.server.control.admin import in_state_dir, serve_admin
from streamsrv.server.jobs.table import open_job_table
from streamsrv.server.runtime.base import Runtime
from streamsrv.server.settings import Settings
from streamsrv.wire.transport.budget import Budget
from .oversight import Oversight, oversee
from .resources import Resources, Server, open_resources
from .state import lock_state
from .worker import Worker, open_worker


@asynccontextmanager
async def open_server(runtime: Runtime, settings: Settings | None = None) -> AsyncIterator[Server]:
    """Serve `runtime` until the block ends; then shut down as `streamsrv serve` does on SIGTERM.

    If the block is cancelled or raises, the open sessions fail at once, and are told why.
    """
    stop, stopped = trio.Event(), trio.Event()

    async def serve(task_status: trio.TaskStatus[Server]) -> None:
        with trio.CancelScope() as scope:
            async with _open_server(runtime, settings or Settings()) as server:
                scope.shield = True  # only `stop` ends it, so that it always shuts down in order
                task_status.started(server)
                await stop.wait()
        stopped.set()

    async with background() as nursery:
        server: Server = await nursery.start(serve)
        try:
            yield server
            stop.set()
            await stopped.wait()
        finally:
            server.skip_grace()
            stop.set()


@asynccontextmanager
async def _open_server(runtime: Runtime, settings: Settings) -> AsyncIterator[Server]:
    with lock_state(settings.state_dir):
        # The blocks end in reverse, so the worker's commands end before the runtime does.
        async with open_resources(settings) as resources, background() as nursery:
            await resources.open_all()
            await nursery.start(runtime.run)
            async with open_own_worker(resources, runtime, has_admin_socket=True) as worker:
                worker.accept([listener.dup() for listener in resources.listeners])
                async with background() as relay:
                    if settings.cri_listen:
                        from .relaying import start_relay

                        endpoint = worker.runtime_endpoint
                        await start_relay(relay, resources, endpoint, worker.check_call)
                    server = await resources.announce()
                    yield server
                    resources.stop_listening()
                    server._grace.relative_deadline = settings.shutdown_grace
                    await worker.shut_down(server._grace)


@asynccontextmanager
async def open_own_worker(
    resources: Resources, runtime: Runtime, *, has_admin_socket: bool = False
) -> AsyncIterator[Worker]:
    """A worker that uses `resources` and a job table directly, with no control socket between."""
    assert resources.trust
    settings, ledger, owner = resources.settings, resources.ledger, resources.trust.owner
    budget = Budget(settings.buffer_budget)
    async with open_job_table(settings, runtime, ledger, budget) as table:
        ledger.metrics.spool_bytes.set_function(lambda: table.spool_bytes)
        people = People(settings, resources.identify, None)
        shared = ledger, owner, resources.issuer, budget, table
        opening = open_worker(settings, runtime, *shared, people)
        async with opening as worker, background() as nursery:

            async def pass_on(call: messages.Dismiss | messages.Follow) -> object:
                with suppress(NotFound):
                    return await oversee(worker.sessions, call)
                return await oversee(table, call)

            oversight = Oversight(resources, pass_on)
            nursery.start_soon(oversight.keep_pruning)
            if has_admin_socket:
                await nursery.start(serve_admin, in_state_dir(settings.state_dir), oversight.answer)
            yield worker
        await table.fail_all("the server has shut down")
