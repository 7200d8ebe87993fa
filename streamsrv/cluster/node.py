"""`streamsrv serve --register-node`: a server that is a node of a cluster."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import trio

from ..client.config import Section, load_kubeconfig
from ..errors import ConfigError
from ..runtime.local.runtime import ProcessRuntime
from ..server.lifecycle import Server, serving
from ..settings import Settings
from ..tasks import background
from .api import ApiClient
from .certificates import NodeCertificate
from .events import Events
from .pods import Pods
from .podworker import Node
from .registration import Registration
from .reviews import ClusterReviewer
from .watch import PodWatch

# A certificate's CN holds 64 characters, and "system:node:" takes 12.
_NODE_NAME = re.compile(r"(?=.{1,52}$)[a-z0-9]+((\.|-+)[a-z0-9]+)*")


@asynccontextmanager
async def serving_as_node(
    runtime: ProcessRuntime, settings: Settings, ip: str, kubeconfig: Path, *, bootstrap: bool
) -> AsyncIterator[Server]:
    """With `bootstrap`, the kubeconfig's credentials serve only to request the node's own."""
    name, folder = settings.node_name, settings.state_dir / "node"
    if not _NODE_NAME.fullmatch(name):
        raise ConfigError(
            f"--node-name {name!r} must be a lower-case DNS name of at most 52 characters"
        )
    folder.mkdir(mode=0o700, exist_ok=True)
    async with background() as rotation:
        if bootstrap:
            cluster = await _join(kubeconfig, NodeCertificate(folder, name), rotation)
        else:
            cluster = ApiClient.from_kubeconfig(kubeconfig)
        certificate = None
        if not settings.tls_cert:
            certificate = NodeCertificate(folder, name, [ip, *settings.tls_san])
            if not certificate.current():
                certificate.store_stand_in()
            settings = replace(settings, tls_cert=certificate.path, tls_key=certificate.path)

        async def be_node(port: int) -> None:
            async with background() as nursery:
                await nursery.start(Registration(cluster, name, ip, port).keep_ready)
                if certificate:  # only now, as approvers check a request against its Node
                    nursery.start_soon(certificate.keep_rotated, lambda: cluster)
                events = Events(cluster, name)
                nursery.start_soon(events.keep_sending)
                await PodWatch(cluster, name, Pods(Node(cluster, runtime, events), nursery)).run()

        async with (
            serving(runtime, settings, ClusterReviewer(cluster)) as server,
            background() as nursery,
        ):
            nursery.start_soon(be_node, server.port)
            yield server


async def _join(
    kubeconfig: Path, certificate: NodeCertificate, rotation: trio.Nursery
) -> ApiClient:
    """The cluster, as reached with the node's client certificate."""
    config, path = load_kubeconfig(kubeconfig), certificate.path.absolute()
    user = Section({"client-certificate": str(path), "client-key": str(path)}, path)
    if not certificate.current():
        newcomer = ApiClient.from_kubeconfig(kubeconfig)
        await certificate.obtain(lambda: newcomer)
    cluster = ApiClient(replace(config, user=user).endpoint)

    def requester() -> ApiClient:
        return cluster if certificate.current() else ApiClient.from_kubeconfig(kubeconfig)

    rotation.start_soon(certificate.keep_rotated, requester, cluster.reload_credentials)
    return cluster
