"""TLS contexts, and the identity in a verified peer certificate."""

import ctypes
import os
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_MFD_CLOEXEC = 1


class CertificateError(Exception):
    """A certificate or key cannot be used. The message names the file."""


@dataclass(frozen=True, slots=True)
class Identity:
    """Whom a client certificate names: its CN is the user, and its O values are the groups."""

    user: str
    groups: tuple[str, ...]
    issuer: str


def peer_identity(socket: ssl.SSLSocket) -> Identity | None:
    certificate: Any = socket.getpeercert()
    if not certificate:
        return None

    def values(part: str, wanted: str) -> tuple[str, ...]:
        return tuple(value for rdn in certificate[part] for key, value in rdn if key == wanted)

    if not (users := values("subject", "commonName")):
        return None
    issuer = "/".join(values("issuer", "commonName"))
    return Identity(users[-1], values("subject", "organizationName"), issuer)


def server_context(certificate: Path, key: Path, client_cas: Sequence[Path]) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_OPTIONAL  # a missing certificate gets a 401, not a TLS alert
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # trust intermediate CAs, as Go does
    # With TLS resumption, a client could still connect after its CA was removed.
    context.options |= ssl.OP_NO_TICKET | ssl.OP_NO_RENEGOTIATION
    context.num_tickets = 0
    context.options &= ~ssl.OP_CIPHER_SERVER_PREFERENCE  # Go clients then get the faster AES-128
    context.set_alpn_protocols(["h2", "http/1.1"])
    with _loading(f"the certificate {certificate} with the key {key}"):
        # The empty password keeps OpenSSL from prompting for one.
        context.load_cert_chain(certificate, key, password="")
    for path in client_cas:
        with _loading(f"the client CA {path}"):
            context.load_verify_locations(path)
    return context


def client_context(
    ca: bytes | None = None,
    certificate: bytes | None = None,
    key: bytes | None = None,
    *,
    verify: bool = True,
) -> ssl.SSLContext:
    """A context from PEM data. Without `ca`, the system's authorities are trusted."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif ca:
        with _loading("the certificate authority"), _as_file(ca) as path:
            context.load_verify_locations(path)
    else:
        context.load_default_certs()
    if certificate:
        with (
            _loading("the client certificate and key"),
            _as_file(certificate) as certificate_path,
            _as_file(key or certificate) as key_path,
        ):
            context.load_cert_chain(certificate_path, key_path, password="")
    return context


@contextmanager
def _as_file(data: bytes) -> Iterator[str]:
    """A path to `data` in memory. `ssl` loads keys only from files; this keeps them off disk."""
    # Python builds that target an old C library, as conda-forge's do, have no `os.memfd_create`.
    if (fd := ctypes.CDLL(None, use_errno=True).memfd_create(b"pem", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(fd, "wb", buffering=0) as file:
        file.write(data)
        yield f"/proc/self/fd/{file.fileno()}"


@contextmanager
def _loading(what: str) -> Iterator[None]:
    """Turn a failure to load `what` into a `CertificateError` that names it."""
    try:
        yield
    except OSError as error:
        raise CertificateError(f"cannot load {what}: {error.strerror}") from None
