"""The server's own certificates and kubeconfig: made at first start, and renewed in time."""

import logging
import os
import time
from contextlib import suppress
from pathlib import Path

import trio
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from streamsrv.certs import kubeconfig
from streamsrv.certs.authority import Authority
from streamsrv.certs.contexts import CertificateError, Identity
from streamsrv.certs.files import write_atomically
from streamsrv.certs.issue import is_host_name
from streamsrv.common import limits
from streamsrv.common.values import join_address, split_address
from streamsrv.server.settings import Settings
from .tls import OWN_NAME

logger = logging.getLogger(__name__)

OWNER = "streamsrv-client"
CLOCK_POLL_INTERVAL = 2
_CLOCK_STEP = 60  # well within the time by which a certificate is backdated
_ANY_ADDRESS = ("0.0.0.0", "::")


class Trust:
    """The certificates and the kubeconfig in the state folder.

    The server owns it and runs `keep_renewed`. `owner` is the identity of the generated
    kubeconfig's client certificate, and `server_certificate` the generated one in DER.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._folder = settings.state_dir
        self._host, _ = split_address(settings.listen)
        self._published_port: int | None = None
        self.owner = Identity(OWNER, (), self._renew().name)

    def url(self, port: int) -> str:
        host = "127.0.0.1" if self._host in _ANY_ADDRESS else self._host
        return f"https://{join_address(host, port)}"

    def write_kubeconfig(self, port: int) -> Path:
        """From now on, it is rewritten at each renewal."""
        self._published_port = port
        ca, certificate, key = (
            (self._folder / name).read_bytes() for name in ("ca.crt", "client.crt", "client.key")
        )
        server_name = OWN_NAME if self._settings.tls_cert else None
        content = kubeconfig.render(self.url(port), ca, OWNER, certificate, key, server_name)
        path = self._folder / "kubeconfig"
        if not path.exists() or path.read_bytes() != content:
            write_atomically(path, content)
        return path

    async def keep_renewed(self) -> None:
        """Renew on a timer, and whenever the clock has been set."""
        while True:
            with trio.move_on_after(limits.RENEWAL_INTERVAL):
                while abs(_clock_offset() - self._offset_at_renewal) < _CLOCK_STEP:
                    await trio.sleep(CLOCK_POLL_INTERVAL)
            try:
                await trio.to_thread.run_sync(self._renew, abandon_on_cancel=True)
                if port := self._published_port:
                    await trio.to_thread.run_sync(
                        self.write_kubeconfig, port, abandon_on_cancel=True
                    )
            except (CertificateError, OSError, RuntimeError) as error:
                logger.error("cannot renew the certificates: %s", error)
                await trio.sleep(CLOCK_POLL_INTERVAL)

    def expiries(self) -> dict[str, float]:
        """When each certificate that can be read expires, as a Unix time. This blocks."""
        paths = {name: self._folder / f"{name}.crt" for name in ("ca", "server", "client")}
        paths["node-client"] = self._folder / "node/client.pem"
        if self._settings.tls_cert:
            paths["tls-cert"] = self._settings.tls_cert
        if self._settings.client_ca:
            paths["client-ca"] = self._settings.client_ca
        times = {}
        for name, path in paths.items():
            with suppress(OSError, ValueError):
                chain = x509.load_pem_x509_certificates(path.read_bytes())
                times[name] = min(each.not_valid_after_utc for each in chain).timestamp()
        return times

    def _renew(self) -> Authority:
        self._offset_at_renewal = _clock_offset()
        hosts = ["localhost", "127.0.0.1", "::1", OWN_NAME, *self._settings.tls_san]
        if self._host not in _ANY_ADDRESS:
            hosts.append(self._host)
        elif is_host_name(own_name := os.uname().nodename):  # the kernel's default is "(none)"
            hosts.append(own_name)
        authority = Authority(self._folder)
        certificate = authority.ensure_server(dict.fromkeys(hosts))
        self.server_certificate = certificate.public_bytes(Encoding.DER)
        authority.ensure_client(OWNER)
        return authority


def _clock_offset() -> float:
    """A number that changes only when the wall clock is set, or the machine sleeps."""
    return time.time() - time.monotonic()
