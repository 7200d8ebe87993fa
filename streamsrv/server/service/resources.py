"""What lasts as long as a server does, however many workers come and go."""

import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

import trio

from streamsrv.certs.contexts import CertificateError
from streamsrv.common.errors import ConfigError
from streamsrv.common.tasks import background
from streamsrv.common.values import split_address
from streamsrv.server.identity.sighting import Sighting
from streamsrv.server.observe.audit import AuditLog
from streamsrv.server.observe.serverledger import ServerLedger
from streamsrv.server.request import User
from streamsrv.server.settings import Settings
from streamsrv.wire.transport.accept import listen_tcp
from .issuer import ServerIssuer
from .trust import Trust

if TYPE_CHECKING:
    from streamsrv.server.identity.asking import Identities

logger = logging.getLogger(__name__)

T = TypeVar("T")


class OnDisk(Protocol):
    """Calls a function that may wait for a disk."""

    def __call__(self, function: Callable[[], T], /) -> Awaitable[T]: ...


class Resources:
    """The ledger, the tokens, the certificates and the listening sockets. None refers to a worker.

    `open_resources` owns it. Each `open_` method raises `ConfigError`, may be tried again, and
    does nothing once it has succeeded.
    """

    def __init__(
        self, settings: Settings, on_disk: OnDisk, stack: ExitStack, nursery: trio.Nursery
    ) -> None:
        self.settings = settings
        self.ledger = ServerLedger(
            settings.max_sessions, settings.node_name, must_audit=bool(settings.audit_log)
        )
        self.identities: Identities | None = None
        self.ledger.metrics.buffer_budget.set(settings.buffer_budget)
        self.issuer = ServerIssuer()
        self.trust: Trust | None = None
        self.tls_listener: socket.socket | None = None
        self.url_listener: socket.socket | None = None  # for the relay's streaming URLs
        if settings.cri_listen:
            self.url_listener = stack.enter_context(listen_tcp("127.0.0.1", 0))
        self._on_disk = on_disk
        self._stack = stack
        self._nursery = nursery
        self._is_auditing = False

    @property
    def listeners(self) -> list[socket.socket]:
        return [listener for listener in (self.tls_listener, self.url_listener) if listener]

    async def identify(self, sighting: Sighting) -> list[User]:
        return await self.identities.identify(sighting) if self.identities else []

    async def open_certificates(self) -> None:
        """The caller must hold the state folder's lock."""
        if not self.trust:
            with as_config_errors(self.settings.state_dir):
                self.trust = await self._on_disk(partial(Trust, self.settings))
            self.ledger.metrics.certificate_expiries = self.trust.expiries
            self._nursery.start_soon(self.trust.keep_renewed)

    async def open_port(self) -> None:
        if not self.trust:
            raise ConfigError("the TLS port needs the certificates in the state folder")
        if not self.tls_listener:
            listener = listen_tcp(*split_address(self.settings.listen))
            self.tls_listener = self._stack.enter_context(listener)
            if self.settings.handoff:
                self.issuer.offer_handoff(listener, self.trust)
        await trio.lowlevel.checkpoint()

    async def open_audit(self) -> None:
        """The audit log, and the folder for recordings."""
        settings = self.settings
        if settings.audit_log and not self._is_auditing:
            with as_config_errors(settings.audit_log):
                log = await self._on_disk(partial(AuditLog, settings.audit_log))
            await self._nursery.start(self.ledger.keep_auditing, log)
            self._is_auditing = True
        if folder := settings.record_dir:
            with as_config_errors(folder):
                await self._on_disk(partial(folder.mkdir, mode=0o700, parents=True, exist_ok=True))

    async def open_all(self) -> None:
        await self.open_certificates()
        await self.open_port()
        await self.open_audit()

    async def announce(self) -> "Server":
        """Write the kubeconfig, which is the sign that the open port is served."""
        assert self.trust and self.tls_listener
        port = self.tls_listener.getsockname()[1]
        with as_config_errors(self.settings.state_dir):
            kubeconfig = await self._on_disk(partial(self.trust.write_kubeconfig, port))
        logger.info("serving on %s", self.trust.url(port))
        return Server(self.trust.url(port), port, kubeconfig)

    def stop_listening(self) -> None:
        for listener in self.listeners:
            listener.close()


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


async def _in_this_thread(function: Callable[[], T], /) -> T:
    """For a server that serves nobody yet, and must leave no thread in its host program."""
    await trio.lowlevel.checkpoint()
    return function()


@asynccontextmanager
async def open_resources(
    settings: Settings, on_disk: OnDisk = _in_this_thread
) -> AsyncIterator[Resources]:
    """Only what cannot fail by the disk or a taken port is open at first."""
    with ExitStack() as stack:
        async with background() as nursery, AsyncExitStack() as asking:
            resources = Resources(settings, on_disk, stack, nursery)
            if kubeconfig := settings.identity_kubeconfig:
                from streamsrv.server.identity.asking import (
                    open_identities,  # late: it takes memory
                )

                opening = open_identities(kubeconfig, may_come_later=bool(settings.cri_listen))
                resources.identities = await asking.enter_async_context(opening)
            yield resources


@contextmanager
def as_config_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except CertificateError as error:
        raise ConfigError(str(error)) from None
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename or path}: {error.strerror}") from None
