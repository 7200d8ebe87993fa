"""One ssh connection to a pod, on stdin and stdout."""

from collections.abc import Awaitable, Sequence
from dataclasses import replace
from functools import partial

import asyncssh

from streamsrv.client.asynciobridge import call_in_trio
from streamsrv.client.container import PodContainer
from streamsrv.client.cuts import Notice
from streamsrv.client.podclient import PodClient, containers, default_container
from streamsrv.client.workloads import Workload
from streamsrv.common.errors import ConfigError
from .commands import run_command
from .forwarding import connect, listen
from .sftp import PodSftp
from .stdio import StdioTransport

SUFFIX = ".pod"
_WINDOW = 8 * 1024 * 1024
_PACKET = 256 * 1024 - 1024  # OpenSSH takes 256 KiB with the head
_CIPHERS = "aes128-gcm@openssh.com", "aes256-gcm@openssh.com", "aes128-ctr", "aes256-ctr"


async def serve(client: PodClient, host: str, container: str | None, report: Notice) -> None:
    """Returns when the ssh client has gone. `host` is `POD[.NAMESPACE].pod`, or `KIND/NAME`."""
    if "/" not in host:
        if not host.endswith(SUFFIX):
            raise ConfigError(f"{host} is not POD{SUFFIX} or POD.NAMESPACE{SUFFIX}")
        pod, dot, namespace = host.removesuffix(SUFFIX).rpartition(".")
        client, host = (client.in_namespace(namespace), pod) if dot else (client, namespace)
    name = await call_in_trio(partial(Workload.parse(host).pod, client, notice=report))
    found = await call_in_trio(partial(client.pod, name))
    place = PodContainer(client, name, container or default_container(found))
    server = _PodServer(place, [spec["name"] for spec in containers(found)], report)
    try:
        connection = await asyncssh.connect_reverse(
            "stdio",
            tunnel=StdioTransport(),
            server_factory=lambda: server,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            process_factory=lambda process: run_command(server.container, process),
            sftp_factory=lambda channel: PodSftp(channel, server.container, report),
            allow_scp=True,
            encryption_algs=_CIPHERS,
            window=_WINDOW,
            max_pktsize=_PACKET,
            encoding=None,
            line_editor=False,
            agent_forwarding=False,
            gss_host=None,
            config=None,
        )
    except (asyncssh.Error, OSError) as error:
        raise ConfigError(f"this is to be ssh's ProxyCommand: {error}") from None
    await connection.wait_closed()


class _PodServer(asyncssh.SSHServer):
    """Answers the requests of one connection. Whoever has started this process is let in."""

    def __init__(self, container: PodContainer, names: Sequence[str], report: Notice) -> None:
        self.container = container
        self._names = names  # of the pod's containers, one of which the login's name may choose
        self._report = report

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._connection = conn

    def begin_auth(self, username: str) -> bool:
        if username in self._names:
            self.container = replace(self.container, name=username)
        return False

    def connection_requested(
        self, dest_host: str, dest_port: int, orig_host: str, orig_port: int
    ) -> Awaitable[asyncssh.SSHTCPSession[bytes]]:
        return connect(self.container, dest_host, dest_port, self._report)

    async def server_requested(
        self, listen_host: str, listen_port: int
    ) -> asyncssh.SSHListener | bool:
        where = self._connection, listen_host, listen_port
        return await listen(self.container, *where, self._report) or False
