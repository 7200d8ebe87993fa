"""`open_server`: a whole server in the caller's process, with one worker and no helpers."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from ..request import StreamingCall
from ..runtime.base import Runtime
from ..settings import Settings
from ..tasks import background
from .lifecycle import Resources, Server, open_resources, serving
from .state import lock_state
from .worker import Worker, open_worker


@asynccontextmanager
async def open_server(runtime: Runtime, settings: Settings | None = None) -> AsyncIterator[Server]:
    """Serve `runtime` until the block ends; then shut down as `streamsrv serve` does on SIGTERM."""
    settings = settings or Settings()
    with lock_state(settings.state_dir):
        # The blocks end in reverse, so the worker's jobs end before the runtime does.
        async with open_resources(settings) as resources, background() as nursery:
            await nursery.start(runtime.run)
            async with open_own_worker(resources, runtime) as worker:
                worker.accept([listener.dup() for listener in resources.listeners])
                async with serving(resources, worker, worker.runtime_endpoint) as server:
                    yield server


def open_own_worker(resources: Resources, runtime: Runtime) -> AbstractAsyncContextManager[Worker]:
    """A worker that uses `resources` directly, with no control socket between them."""

    async def redeem(segments: list[str]) -> StreamingCall:
        return resources.tokens.redeem(segments)

    return open_worker(resources.settings, runtime, resources.ledger, resources.trust.owner, redeem)
