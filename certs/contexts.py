"""TLS contexts, and the identity in a verified peer certificate."""

import errno
import os
import ssl
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_PIPE_SIZE = 16 * 1024  # what a pipe takes with nobody reading it, on macOS too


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
    context = _new_context(ssl.PROTOCOL_TLS_SERVER)
    context.set_ciphers("ECDHE+AESGCM:ECDHE+CHACHA20:ECDHE+AES")  # forward secrecy, as a kubelet's
    context.verify_mode = ssl.CERT_OPTIONAL  # a missing certificate gets a 401, not a TLS alert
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
    context = _new_context(ssl.PROTOCOL_TLS_CLIENT)
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif ca:
        with _loading("the certificate authority"):
            context.load_verify_locations(cadata=ca.decode("ascii", "ignore") + "\n")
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


def _new_context(side: int) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    # Debian's Python sets no lowest version. A higher one in OpenSSL's configuration stays.
    context.minimum_version = max(context.minimum_version, ssl.TLSVersion.TLSv1_2)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # trust intermediate CAs, as Go does
    return context


@contextmanager
def _as_file(data: bytes) -> Iterator[str]:
    """A path from which `data` can be read once. `ssl` loads keys only from files.

    A pipe keeps the key off the disk. Windows has no path for one.
    """
    if len(data) <= _PIPE_SIZE and os.path.isdir("/dev/fd"):
        reader, writer = os.pipe()
        with open(reader, "rb"):
            with open(writer, "wb") as pipe:
                pipe.write(data)
            yield f"/dev/fd/{reader}"
    else:
        with tempfile.TemporaryDirectory(prefix="streamsrv-") as private:
            path = os.path.join(private, "pem")
            Path(path).write_bytes(data)
            yield path


@contextmanager
def _loading(what: str) -> Iterator[None]:
    """Turn a failure to load `what` into a `CertificateError` that names it."""
    try:
        yield
    except OSError as error:
        # After OpenSSL has tried to seek in a pipe, `ssl` reports that in place of the real cause.
        why = "it is not PEM, or the two do not match" if error.errno == errno.ESPIPE else None
        raise CertificateError(f"cannot load {what}: {why or error.strerror or error}") from None
