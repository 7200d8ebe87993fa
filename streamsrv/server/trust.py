"""The server's certificates: made at first start, renewed in time, reloaded when they change."""

import logging
import os
import ssl
from contextlib import suppress
from pathlib import Path

import trio

from .. import limits
from ..certs import kubeconfig
from ..certs.authority import Authority
from ..certs.contexts import CertificateError, Identity, server_context
from ..certs.files import write_atomically
from ..certs.issue import is_host_name
from ..settings import Settings, join_address

logger = logging.getLogger(__name__)

OWNER = "streamsrv-client"
# A client that asks for this name by SNI gets the generated certificate even with `--tls-cert`,
# so the generated kubeconfig works whatever names and CA the operator's certificate has.
OWN_NAME = "streamsrv.internal"
_ANY_ADDRESS = ("0.0.0.0", "::")


class Trust:
    """The server's TLS context, and the certificates and kubeconfig in its state folder.

    The server owns it and runs `keep_renewed`. Its worker calls `context` for each connection.
    `owner` is the identity of the generated kubeconfig's client certificate.
    """

    def __init__(self, settings: Settings, host: str) -> None:
        self._settings = settings
        self._folder = folder = settings.state_dir
        self._host = host
        self._generated = folder / "server.crt", folder / "server.key"
        self._provided = None
        if settings.tls_cert and settings.tls_key:
            self._provided = settings.tls_cert, settings.tls_key
        self._client_cas = [folder / "ca.crt", *filter(None, [settings.client_ca])]
        self.owner = Identity(OWNER, (), self._renew().name)
        self._loaded_from = self._failed_on = self._fingerprint()
        self._context = self._load()

    def context(self) -> ssl.SSLContext:
        """The context for a new connection, reloaded first if one of its files has changed."""
        if (fingerprint := self._fingerprint()) != self._loaded_from:
            try:
                self._context, self._loaded_from = self._load(), fingerprint
                logger.info("reloaded the certificates")
            except CertificateError as error:
                # The next connection tries again: the cause may be a lack of descriptors.
                if self._failed_on != fingerprint:
                    logger.error("keeping the old certificates: %s", error)
                self._failed_on = fingerprint
        return self._context

    def url(self, port: int) -> str:
        host = "127.0.0.1" if self._host in _ANY_ADDRESS else self._host
        return f"https://{join_address(host, port)}"

    def write_kubeconfig(self, port: int) -> Path:
        ca, certificate, key = (
            (self._folder / name).read_bytes() for name in ("ca.crt", "client.crt", "client.key")
        )
        server_name = OWN_NAME if self._provided else None
        content = kubeconfig.render(self.url(port), ca, OWNER, certificate, key, server_name)
        path = self._folder / "kubeconfig"
        if not path.exists() or path.read_bytes() != content:
            write_atomically(path, content)
        return path

    async def keep_renewed(self, port: int) -> None:
        while True:
            await trio.sleep(limits.RENEWAL_INTERVAL)
            try:
                self._renew()
                self.write_kubeconfig(port)
            except (CertificateError, OSError) as error:
                logger.error("cannot renew the certificates: %s", error)

    def _renew(self) -> Authority:
        hosts = ["localhost", "127.0.0.1", "::1", OWN_NAME, *self._settings.tls_san]
        if self._host not in _ANY_ADDRESS:
            hosts.append(self._host)
        elif is_host_name(own_name := os.uname().nodename):  # the kernel's default is "(none)"
            hosts.append(own_name)
        authority = Authority(self._folder)
        authority.ensure_server(dict.fromkeys(hosts))
        authority.ensure_client(OWNER)
        return authority

    def _load(self) -> ssl.SSLContext:
        generated = server_context(*self._generated, self._client_cas)
        if not self._provided:
            return generated

        def choose(connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, _: object) -> None:
            if name == OWN_NAME:
                connection.context = generated

        provided = server_context(*self._provided, self._client_cas)
        provided.sni_callback = choose
        return provided

    def _fingerprint(self) -> list[tuple[int, int, int]]:
        """A value that changes when any of the context's files does."""
        marks = []
        for path in (*self._generated, *(self._provided or ()), *self._client_cas):
            with suppress(OSError):
                status = path.stat()
                marks.append((status.st_ino, status.st_size, status.st_ctime_ns))
        return marks
