"""`streamsrv serve --register-node`: a server that is a node of a cluster."""

import logging
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from pathlib import Path

import trio

from streamsrv.common.errors import ConfigError
from streamsrv.common.tasks import background
from streamsrv.server.runtime.local.runtime import ProcessRuntime
from streamsrv.server.service.resources import Server
from streamsrv.server.settings import Settings
from streamsrv.server.unix.listeners import can_find_listeners
from streamsrv.wire.apiclient import ApiClient
from .certificates import NodeCertificate
from .events import EventRecorder
from .pods import PodWorkers
from .podworker import NodeServices
from .registration import NodeRegistration
from .watch import PodWatch

logger = logging.getLogger(__name__)

# A certificate's CN holds 64 characters, and "system:node:" takes 12.
_NODE_NAME = re.compile(r"(?=.{1,52}$)[a-z0-9]+((\.|-+)[a-z0-9]+)*")

# Runs the server. The path is that of the node's own client certificate, if it has one.
Serve = Callable[[Settings, Path | None], AbstractAsyncContextManager[Server | None]]


@asynccontextmanager
async def serving_as_node(
    serve: Serve,
    runtime: ProcessRuntime,
    settings: Settings,
    ip: str,
    kubeconfig: Path,
    *,
    bootstrap: bool,
) -> AsyncIterator[Server]:
    """Run a server, register it as a node, and run the pods that are assigned to it.

    With `bootstrap`, the kubeconfig's credentials are used only to request the node's own client
    certificate. The block starts as soon as the server listens, which is before it has registered.
    """
    name, folder = settings.node_name, settings.state_dir / "node"
    if not _NODE_NAME.fullmatch(name):
        raise ConfigError(
            f"--node-name {name!r} must be a lower-case DNS name of at most 52 characters"
        )
    if not can_find_listeners():
        logger.warning("httpGet and tcpSocket probes will fail: they need the kernel's tcp_diag")
    folder.mkdir(mode=0o700, exist_ok=True)
    async with background() as rotation:
        credentials = NodeCertificate(folder, name) if bootstrap else None
        if credentials:
            api = await _bootstrap(kubeconfig, credentials, rotation)
        else:
            api = ApiClient.for_node(kubeconfig)
        certificate = None
        if not settings.tls_cert:
            certificate = NodeCertificate(folder, name, [ip, *settings.tls_san])
            if not certificate.current():
                certificate.store_self_signed()
            settings = replace(settings, tls_cert=certificate.path, tls_key=certificate.path)

        async def run_node(port: int) -> None:
            async with background() as nursery:
                await nursery.start(NodeRegistration(api, name, ip, port).keep_ready)
                if certificate:  # after registering, because approvers check a CSR against its Node
                    nursery.start_soon(certificate.keep_rotated, lambda: api)
                events = EventRecorder(api, name)
                nursery.start_soon(events.keep_sending)
                workers = PodWorkers(NodeServices(api, runtime, events), nursery)
                await PodWatch(api, name, workers).run()

        async with (
            serve(settings, credentials.path if credentials else None) as server,
            background() as nursery,
        ):
            assert server  # a node has no relay
            nursery.start_soon(run_node, server.port)
            yield server


async def _bootstrap(
    kubeconfig: Path, certificate: NodeCertificate, rotation: trio.Nursery
) -> ApiClient:
    """A client that authenticates with the node's certificate, which is requested if need be.

    The certificate is rotated in the nursery `rotation`. If it expires all the same, the next one
    is requested with the kubeconfig's credentials again.
    """
    if not certificate.current():
        bootstrap_api = ApiClient.for_node(kubeconfig)
        await certificate.obtain(lambda: bootstrap_api)
    api = ApiClient.for_node(kubeconfig, certificate.path)

    def get_api() -> ApiClient:
        return api if certificate.current() else ApiClient.for_node(kubeconfig)

    rotation.start_soon(certificate.keep_rotated, get_api)
    return api
