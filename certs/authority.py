"""The server's own CA, kept in a folder with the certificates that it has signed."""

import secrets
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from . import issue
from .contexts import CertificateError
from .files import write_atomically

CA_LIFETIME = timedelta(days=3650)
LIFETIME = timedelta(days=365)
RENEW_BEFORE = timedelta(days=30)

_Extensions = list[x509.ExtensionType]
_CLIENT = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
_SERVER = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])


class Authority:
    """The certificate authority whose `ca.crt` and `ca.key` are in `folder`.

    Constructing it creates the CA if there is none, and renews it if it expires soon. It holds no
    open file and takes no lock. It does blocking disk I/O, and raises `CertificateError` for a
    damaged file.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        key, certificate = self._read("ca")
        if certificate and not (key and certificate.public_key() == key.public_key()):
            # A new CA would lock out every client, so that is for the operator to decide.
            raise CertificateError(
                f"{folder / 'ca.key'} is missing or is not the key of ca.crt; "
                "restore it, or remove both to start over with a new CA"
            )
        self._key = key or issue.new_key()
        if not certificate or _needs_renewal(certificate):
            # With the same name and key, all that the old certificate signed stays valid.
            new_name = issue.subject(f"streamsrv-ca-{secrets.token_hex(8)}")
            name = certificate.subject if certificate else new_name
            certificate = issue.sign(name, self._key, name, self._key, CA_LIFETIME)
            self._write("ca", self._key, certificate)
        self._certificate = certificate

    @property
    def name(self) -> str:
        return str(self._certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)[0].value)

    def issue_client(
        self, user: str, groups: Iterable[str] = (), lifetime: timedelta = LIFETIME
    ) -> tuple[bytes, bytes]:
        """A new certificate and its key, as PEM."""
        key = issue.new_key()
        try:
            certificate = self._sign(issue.subject(user, groups), key, lifetime, [_CLIENT])
        except (ValueError, OverflowError) as error:
            raise CertificateError(f"cannot issue a certificate for {user!r}: {error}") from None
        return issue.certificate_pem(certificate), issue.key_pem(key)

    def ensure_client(self, user: str) -> None:
        """Issue `client.crt` and `client.key`, unless they are valid and not about to expire."""
        self._ensure("client", issue.subject(user), [_CLIENT])

    def ensure_server(self, hosts: Iterable[str]) -> x509.Certificate:
        """Likewise for `server.crt` and `server.key`, which must also name exactly `hosts`."""
        names = issue.alternative_names(hosts)
        return self._ensure("server", issue.subject("streamsrv"), [_SERVER, names])

    def _ensure(self, stem: str, name: x509.Name, extensions: _Extensions) -> x509.Certificate:
        key, certificate = self._read(stem)
        if (
            key
            and certificate
            and certificate.public_key() == key.public_key()
            and self._has_signed(certificate)
            and not _needs_renewal(certificate)
            and all(wanted in [e.value for e in certificate.extensions] for wanted in extensions)
        ):
            return certificate
        key = key or issue.new_key()  # reusing the key means that the two files always match
        certificate = self._sign(name, key, LIFETIME, extensions)
        self._write(stem, key, certificate)
        return certificate

    def _sign(
        self, name: x509.Name, key: issue.Key, lifetime: timedelta, extensions: _Extensions
    ) -> x509.Certificate:
        return issue.sign(name, key, self._certificate.subject, self._key, lifetime, extensions)

    def _has_signed(self, certificate: x509.Certificate) -> bool:
        try:
            certificate.verify_directly_issued_by(self._certificate)
        except (ValueError, TypeError, InvalidSignature):
            return False
        return True

    def _read(self, stem: str) -> tuple[issue.Key | None, x509.Certificate | None]:
        key = certificate = None
        try:
            if (path := self._folder / f"{stem}.key").exists():
                loaded = load_pem_private_key(path.read_bytes(), password=None)
                if not isinstance(loaded, issue.Key):
                    raise TypeError("not an elliptic-curve key")
                key = loaded
            if (path := self._folder / f"{stem}.crt").exists():
                certificate = x509.load_pem_x509_certificate(path.read_bytes())
        except (ValueError, TypeError) as error:
            raise CertificateError(
                f"{path} is damaged; restore it, or remove it to get a new one ({error})"
            ) from None
        return key, certificate

    def _write(self, stem: str, key: issue.Key, certificate: x509.Certificate) -> None:
        write_atomically(self._folder / f"{stem}.key", issue.key_pem(key))
        write_atomically(self._folder / f"{stem}.crt", issue.certificate_pem(certificate), 0o644)


def _needs_renewal(certificate: x509.Certificate) -> bool:
    """Whether it expires soon, or was issued while the clock was ahead and so is not valid yet."""
    latest = certificate.not_valid_after_utc - RENEW_BEFORE
    return not certificate.not_valid_before_utc <= datetime.now(UTC) <= latest
