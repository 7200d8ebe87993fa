"""What lasts as long as a server does, and the order in which a server starts and stops.

Connections are served by workers: one in this process (`embedded.py`), or child processes that
come and go (`supervisor.py`).
"""

import logging
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import trio

from streamsrv.certs.contexts import CertificateError
from streamsrv.common.errors import ConfigError
from streamsrv.common.tasks import background
from streamsrv.common.values import split_address
from streamsrv.server.observe.serverledger import ServerLedger, open_ledger
from streamsrv.server.relay.tokens import Tokens
from streamsrv.server.request import StreamingCall
from streamsrv.server.settings import Settings
from streamsrv.wire.transport.accept import listen_tcp
from .trust import Trust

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


@dataclass(frozen=True)
class Resources:
    """What outlives any worker. None of these refers back to one."""

    settings: Settings
    listeners: list[socket.socket]  # the TLS port's, and with a relay the streaming URLs'
    trust: Trust
    ledger: ServerLedger
    tokens: Tokens


class Workers(Protocol):
    """What a server needs of whoever serves its connections."""

    async def check_call(self, call: StreamingCall) -> None:
        """Raises `Unavailable` if no worker can serve the call now, or the error in the call."""

    async def shut_down(self, grace: trio.CancelScope) -> None:
        """Admit no more sessions, let the open ones run until `grace` ends, then fail the rest."""


@asynccontextmanager
async def open_resources(settings: Settings) -> AsyncIterator[Resources]:
    """The caller must hold the state folder's lock."""
    host, port = split_address(settings.listen)
    async with AsyncExitStack() as stack:
        listeners = [stack.enter_context(listen_tcp(host, port))]
        if settings.cri_listen:
            listeners.append(stack.enter_context(listen_tcp("127.0.0.1", 0)))
        with as_config_errors(settings.state_dir):
            trust = Trust(settings, host, listeners[0].getsockname()[1])
            ledger = await stack.enter_async_context(open_ledger(settings))
            if settings.record_dir:
                settings.record_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        ledger.metrics.certificate_expiries = trust.expiries
        (await stack.enter_async_context(background())).start_soon(trust.keep_renewed)
        yield Resources(settings, listeners, trust, ledger, Tokens())


@asynccontextmanager
async def serving(
    resources: Resources, workers: Workers, runtime_endpoint: str
) -> AsyncIterator[Server]:
    """Open the relay, if there is to be one, and announce the server. Shut down at the end."""
    settings, trust, ledger = resources.settings, resources.trust, resources.ledger
    async with background() as relay:
        if settings.cri_listen:
            # These are imported late, as they load protobuf.
            from streamsrv.server.relay.proxy import serve_cri
            from streamsrv.server.relay.urls import StreamingUrls

            base = f"http://127.0.0.1:{resources.listeners[1].getsockname()[1]}"
            urls = StreamingUrls(settings, base, resources.tokens, ledger, workers.check_call)
            await relay.start(
                serve_cri, settings.cri_listen, runtime_endpoint, urls, ledger.metrics
            )
        with as_config_errors(settings.state_dir):
            server = Server(trust.url, trust.port, trust.write_kubeconfig())
        logger.info("serving on %s", server.url)
        yield server
        for listener in resources.listeners:
            listener.close()
        server._grace.relative_deadline = settings.shutdown_grace
        await workers.shut_down(server._grace)


@contextmanager
def as_config_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except CertificateError as error:
        raise ConfigError(str(error)) from None
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename or folder}: {error.strerror}") from None
