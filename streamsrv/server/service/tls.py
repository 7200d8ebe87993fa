"""A worker's TLS context, reloaded when one of its files changes."""

import logging
import ssl
from contextlib import suppress

from streamsrv.certs.contexts import CertificateError, server_context
from streamsrv.common.errors import ConfigError
from streamsrv.protocols import ticket
from streamsrv.server.settings import Settings

logger = logging.getLogger(__name__)

# A client that asks for this name by SNI gets the generated certificate even with `--tls-cert`,
# so the generated kubeconfig works whatever names and CA the operator's certificate has.
OWN_NAME = ticket.SERVER_NAME


class TlsContexts:
    """Loads the certificates that `Trust` keeps in the state folder, and the operator's own.

    A worker owns it, and calls `context` for each connection.
    """

    def __init__(self, settings: Settings) -> None:
        folder = settings.state_dir
        self._generated = folder / "server.crt", folder / "server.key"
        self._provided = None
        if settings.tls_cert and settings.tls_key:
            self._provided = settings.tls_cert, settings.tls_key
        self._client_cas = [folder / "ca.crt", *filter(None, [settings.client_ca])]
        self._loaded_from = self._failed_on = self._fingerprint()
        try:
            self._context = self._load()
        except CertificateError as error:
            raise ConfigError(str(error)) from None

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
