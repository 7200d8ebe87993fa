"""The node's client and serving certificates: requesting, storing and rotating them."""

import base64
import logging
import random
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

import trio
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from streamsrv.certs import issue
from streamsrv.certs.files import write_atomically
from streamsrv.common.errors import Refused, StreamError, Unavailable
from streamsrv.wire.apiclient import ApiClient
from streamsrv.wire.remote.kubeapi import Json
from .backoff import Backoff

logger = logging.getLogger(__name__)

_CSRS = "/apis/certificates.k8s.io/v1/certificatesigningrequests"
_SIGNERS = {
    "client": ("kubernetes.io/kube-apiserver-client-kubelet", "client auth"),
    "serving": ("kubernetes.io/kubelet-serving", "server auth"),
}
_APPROVAL_TIMEOUT = 15 * 60
_REMINDER_INTERVAL = 60
_CLOCK_CHECK_INTERVAL = 30


class NodeCertificate:
    """One of the node's certificates: the serving one if `hosts` is given, else the client one.

    It owns the file at `path`, which holds both the certificate and its key so that a rotation
    replaces them atomically. Only one task at a time may run `obtain` or `keep_rotated`.
    """

    def __init__(self, folder: Path, node: str, hosts: Sequence[str] = ()) -> None:
        self._role = "serving" if hosts else "client"
        self.path = folder / f"{self._role}.pem"
        self._subject = issue.subject(f"system:node:{node}", ["system:nodes"])
        self._extensions = [issue.alternative_names(dict.fromkeys(hosts))] if hosts else []

    def current(self) -> x509.Certificate | None:
        """The stored certificate, if the cluster issued it for this node and it has not expired."""
        try:
            pem = self.path.read_bytes()
            certificate = x509.load_pem_x509_certificate(pem)
            key = serialization.load_pem_private_key(pem, password=None)
        except (OSError, ValueError, TypeError):
            return None
        extensions = [extension.value for extension in certificate.extensions]
        names = [e for e in extensions if isinstance(e, x509.SubjectAlternativeName)]
        usable = (
            certificate.public_key() == key.public_key()
            and certificate.subject == self._subject
            and certificate.issuer != self._subject
            and list(map(set, names)) == list(map(set, self._extensions))
            and datetime.now(UTC) < certificate.not_valid_after_utc
        )
        return certificate if usable else None

    def store_self_signed(self) -> None:
        """Store a placeholder, which is enough for an API server that does not verify its nodes."""
        key, name = issue.new_key(), self._subject
        certificate = issue.sign(name, key, name, key, timedelta(days=365), self._extensions)
        write_atomically(self.path, issue.certificate_pem(certificate) + issue.key_pem(key))

    async def keep_rotated(self, get_api: Callable[[], ApiClient]) -> None:
        """Obtain a certificate whenever there is none or its renewal is due. Never returns.

        The wait polls the wall clock, because trio's clock stops while the machine is suspended
        and trio has no timer on any other.
        """
        while True:
            if certificate := self.current():
                due = renewal_time(certificate)
                while (seconds := (due - datetime.now(UTC)).total_seconds()) > 0:
                    await trio.sleep(min(seconds, _CLOCK_CHECK_INTERVAL))
            await self.obtain(get_api)
            # A CA that is about to expire issues certificates whose renewal is due at once.
            await trio.sleep(_CLOCK_CHECK_INTERVAL)

    async def obtain(self, get_api: Callable[[], ApiClient]) -> None:
        """Retry until a certificate is stored. Each try asks `get_api` whose credentials to use."""
        backoff = Backoff(f"get a {self._role} certificate", first=2, longest=32, jitter=0.1)
        while True:
            try:
                await self._request(get_api())
                return
            except (StreamError, OSError, ValueError) as error:
                await backoff.wait(error)

    async def _request(self, api: ApiClient) -> None:
        key = issue.new_key()
        name = (await api.create(_CSRS, self._signing_request(key)))["metadata"]["name"]
        chain = await self._wait_for_signature(api, name)
        certificate = x509.load_pem_x509_certificate(chain)
        if certificate.public_key() != key.public_key():
            raise StreamError(f"the certificate in {name} is for another key")
        write_atomically(self.path, chain.rstrip() + b"\n" + issue.key_pem(key))
        logger.info(
            "got a %s certificate, usable until %s", self._role, certificate.not_valid_after_utc
        )

    def _signing_request(self, key: issue.Key) -> Json:
        builder = x509.CertificateSigningRequestBuilder(self._subject)
        for extension in self._extensions:
            builder = builder.add_extension(extension, critical=False)
        pem = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
        signer, usage = _SIGNERS[self._role]
        spec = {"signerName": signer, "usages": ["digital signature", usage]}
        return {
            "metadata": {"generateName": "csr-"},
            "spec": {**spec, "request": base64.b64encode(pem).decode()},
        }

    async def _wait_for_signature(self, api: ApiClient, name: str) -> bytes:
        """Watch the CertificateSigningRequest `name` until it is signed, and return the PEM chain.

        Each watch lasts a minute, so that the log repeats what the node is waiting for.
        """
        chain, approved = b"", False

        def on_change(change: str, request: Json) -> None:
            nonlocal chain, approved
            status = request.get("status", {})
            conditions = {c["type"]: c for c in status.get("conditions", [])}
            if change == "DELETED":
                raise StreamError(f"the request {name} was deleted")
            if end := conditions.get("Denied") or conditions.get("Failed"):
                why = end.get("message") or end.get("reason")
                raise StreamError(f"the request {name} ended as {end['type']} ({why})")
            approved = "Approved" in conditions
            if approved and (chain := base64.b64decode(status.get("certificate", ""))):
                waiting.cancel()

        # Without a version the API server waits for its cache to catch up with etcd, and with an
        # old etcd it gives up.
        query = {"fieldSelector": f"metadata.name={name}", "resourceVersion": "0"}
        backoff = Backoff(f"watch the request {name}")
        with trio.move_on_after(_APPROVAL_TIMEOUT) as waiting:
            while True:
                logger.info(
                    "waiting for the %s certificate: %s",
                    self._role,
                    f"{name} is approved, but the controller manager has not signed it"
                    if approved
                    else f"approve it with `kubectl certificate approve {name}`",
                )
                try:
                    await api.watch(_CSRS, query, _REMINDER_INTERVAL, on_change)
                    await trio.sleep(1)  # do not spin if the server ends each watch at once
                except (Unavailable, Refused) as error:
                    # Keep the request that the log has named, unless our credentials are at fault.
                    if isinstance(error, Refused) and error.status in (401, 403):
                        raise
                    await backoff.wait(error)
        if not chain:
            raise StreamError(f"{name} was not signed within {_APPROVAL_TIMEOUT // 60} minutes")
        return chain


def renewal_time(certificate: x509.Certificate) -> datetime:
    """At 70% to 90% of the validity; random, so that nodes do not all renew at the same time."""
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    return start + (end - start) * random.uniform(0.7, 0.9)
