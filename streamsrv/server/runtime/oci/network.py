"""The network of an OCI container, for a tunnel."""

import io
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from streamsrv.common.errors import NotFound, Unsupported
from streamsrv.server.runtime.network import KernelNetwork
from streamsrv.server.unix.blocking import run_blocking
from streamsrv.server.unix.network import OUR_NAMESPACE, open_namespace
from .container import OciContainer
from .runc import files_of


@asynccontextmanager
async def open_network(container: OciContainer) -> AsyncIterator[KernelNetwork]:
    """Not for a container in a sandbox, whose network namespace is outside its own stack."""
    assert not container.sandbox
    if container.network_confinement:
        raise Unsupported(f"a tunnel would step around {container.network_confinement}")
    user = container.process.get("user") or {}
    # Another user than root keeps only its ambient capabilities when it starts a program.
    sets = container.process.get("capabilities") or {}
    has_right = "CAP_NET_BIND_SERVICE" in (
        sets.get("ambient" if user.get("uid") else "effective") or []
    )
    with await run_blocking(partial(_namespace_of, container)) as namespace:
        is_nodes = os.path.samestat(os.fstat(namespace.fileno()), os.stat(OUR_NAMESPACE))
        yield KernelNetwork(
            namespace,
            container.on_host(user) or (user.get("uid", 0), user.get("gid", 0)),
            may_bind_low_ports=has_right and not (is_nodes and container.id_maps),
            open_files=partial(files_of, container),
        )


def _namespace_of(container: OciContainer) -> io.FileIO:
    namespace = open_namespace(f"/proc/{container.init.pid}/ns/net")
    if not container.is_running():  # so the pid may have been another process's
        namespace.close()
        raise NotFound("the container is not running")
    return namespace
