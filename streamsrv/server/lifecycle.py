"""Starting a server, and shutting it down in order.

What is opened here lasts as long as the server does. What serves connections is in `worker.py`.
"""

import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from pathlib import Path

import trio

from ..api.access import Reviewer
from ..certs.contexts import CertificateError
from ..errors import ConfigError
from ..observe.ledger import Ledger
from ..relay.tokens import Tokens
from ..runtime.base import Runtime
from ..settings import Settings, split_address
from ..tasks import background
from ..transport.accept import accept_forever, listen_tcp
from .state import lock_state
from .trust import Trust
from .worker import Resources, open_worker

logger = logging.getLogger(__name__)


class Server:
    """A running server, as `open_server` yields it. It is of use only inside that block."""

    def __init__(self, url: str, port: int, kubeconfig: Path) -> None:
        self.url = url
        self.port = port
        self.kubeconfig = kubeconfig
        self._grace = trio.CancelScope()

    def skip_grace(self) -> None:
        """At shutdown, fail the remaining sessions at once instead of letting them run on."""
        self._grace.cancel()


@asynccontextmanager
async def open_server(runtime: Runtime, settings: Settings | None = None) -> AsyncIterator[Server]:
    """Serve `runtime` until the block ends; then shut down as `streamsrv serve` does on SIGTERM."""
    settings = settings or Settings()
    with lock_state(settings.state_dir):
        async with serving(runtime, settings) as server:
            yield server


@asynccontextmanager
async def serving(
    runtime: Runtime, settings: Settings, reviewer: Reviewer | None = None
) -> AsyncIterator[Server]:
    """`open_server` for a caller that has already locked the state folder."""
    host, port = split_address(settings.listen)
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listen_tcp(host, port))
        port = listener.getsockname()[1]
        with _as_config_errors(settings.state_dir):
            trust = Trust(settings, host)
            ledger = stack.enter_context(closing(Ledger(settings)))
            if settings.record_dir:
                settings.record_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The stack unwinds in reverse, so the worker's jobs end before the runtime does.
        services = await stack.enter_async_context(background())
        await services.start(runtime.run)
        services.start_soon(trust.keep_renewed, port)
        resources = Resources(runtime, trust, ledger, Tokens())
        worker = await stack.enter_async_context(open_worker(settings, resources, reviewer))
        if settings.cri_listen:
            from ..relay.proxy import serve_cri  # imported late, as it loads protobuf

            urls = stack.enter_context(listen_tcp("127.0.0.1", 0))
            base_url = f"http://127.0.0.1:{urls.getsockname()[1]}"
            relay = await stack.enter_async_context(background())
            await relay.start(serve_cri, settings.cri_listen, runtime, resources.tokens, base_url)
            relay.start_soon(
                accept_forever, urls, worker.connections, worker.streaming_urls.serve, worker.budget
            )
        async with background() as accepting:
            accepting.start_soon(
                accept_forever, listener, worker.connections, worker.https.serve, worker.budget
            )
            with _as_config_errors(settings.state_dir):
                server = Server(trust.url(port), port, trust.write_kubeconfig(port))
            logger.info("serving on %s", server.url)
            yield server
        listener.close()
        server._grace.relative_deadline = settings.shutdown_grace
        await worker.sessions.shut_down(server._grace)


@contextmanager
def _as_config_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except CertificateError as error:
        raise ConfigError(str(error)) from None
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename or folder}: {error.strerror}") from None
