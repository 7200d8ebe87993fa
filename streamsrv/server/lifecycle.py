"""Putting a server together, and taking it apart in good order."""

import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing, contextmanager
from pathlib import Path

import trio

from ..api.access import Access, Reviewer
from ..api.app import App
from ..api.index import PodIndex
from ..api.streaming import Streaming
from ..certs.contexts import CertificateError
from ..errors import ConfigError
from ..http.listener import HttpServer, accept_forever, listen_tcp
from ..runtime.base import Runtime
from ..session.registry import Sessions
from ..settings import Settings, split_address
from ..tasks import background
from .state import lock_state
from .trust import Trust

logger = logging.getLogger(__name__)


class Server:
    """A running server."""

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
    """`open_server` for a caller that already holds the state folder."""
    host, port = split_address(settings.listen)
    async with AsyncExitStack() as stack:
        # Left in reverse: listeners, then connections, then their commands, then the runtime.
        listener = stack.enter_context(listen_tcp(host, port))
        port = listener.getsockname()[1]
        files = stack.enter_context(ExitStack())
        runtime_tasks, workers, connections = [
            await stack.enter_async_context(background()) for _ in range(3)
        ]
        with _naming_files(settings.state_dir):
            trust = Trust(settings, host)
            sessions = files.enter_context(closing(Sessions(settings, workers)))
            if settings.record_dir:
                settings.record_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        index = PodIndex(runtime)
        streaming = Streaming(runtime, index, sessions)
        app = App(streaming, Access(settings, trust.owner, reviewer), settings.node_name)

        await runtime_tasks.start(runtime.run)
        runtime_tasks.start_soon(index.keep_current)
        runtime_tasks.start_soon(sessions.keep_sweeping)
        runtime_tasks.start_soon(trust.keep_renewed, port)
        if settings.cri_listen:
            from ..relay.proxy import serve_cri  # protobuf is loaded only for those who use it

            await connections.start(serve_cri, settings.cri_listen, runtime, streaming)
        async with background() as accepting:
            http = HttpServer(app.handle, sessions, trust.context)
            accepting.start_soon(accept_forever, listener, connections, http.serve)
            with _naming_files(settings.state_dir):
                server = Server(trust.url(port), port, trust.write_kubeconfig(port))
            logger.info("serving on %s", server.url)
            yield server
        listener.close()
        server._grace.relative_deadline = settings.shutdown_grace
        await sessions.shut_down(server._grace)


@contextmanager
def _naming_files(folder: Path) -> Iterator[None]:
    try:
        yield
    except CertificateError as error:
        raise ConfigError(str(error)) from None
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename or folder}: {error.strerror}") from None
