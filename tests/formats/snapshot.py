"""A folder as JSON, with no private key and no date that matters.

`take` replaces each key with a placeholder. `restore` makes a new key for each placeholder, and
signs each certificate again with its old names, extensions and lifetime, starting from now.
"""

import base64
import re
from collections import defaultdict
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)

PEM = r"(?s)-----BEGIN {0}-----\n.*?-----END {0}-----\n"
KEY, CERTIFICATE = PEM.format("PRIVATE KEY"), PEM.format("CERTIFICATE")


def key_id(public_key):
    return x509.SubjectKeyIdentifier.from_public_key(public_key).digest.hex()


def key_pem(key):
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()


def take(folder):
    def placeholder(match):
        key = load_pem_private_key(match[0].encode(), None)
        assert isinstance(key.curve, ec.SECP256R1), "`restore` makes only this kind"
        return f"<key {key_id(key.public_key())}>"

    def decoded(match):
        return f"<base64>{base64.b64decode(match[0]).decode()}</base64>"

    files = {}
    for path in sorted(folder.rglob("*")):
        files[str(path.relative_to(folder))] = entry = {"mode": f"{path.stat().st_mode & 0o777:o}"}
        if path.is_file():
            text = re.sub(r"(?<=-data: )\S+", decoded, path.read_text())  # in a kubeconfig
            entry["text"] = re.sub(KEY, placeholder, text)
    return files


def restore(files, folder):
    keys = defaultdict(lambda: ec.generate_private_key(ec.SECP256R1()))
    signed = {}  # a certificate that is in several files must be the same in all

    def certificate(match):
        return signed.setdefault(match[0], _sign_again(match[0], keys))

    def encoded(match):
        return base64.b64encode(match[1].encode()).decode()

    for name, entry in files.items():
        path = folder / name
        if "text" in entry:
            text = re.sub(CERTIFICATE, certificate, entry["text"])
            text = re.sub(r"<key (\w+)>", lambda match: key_pem(keys[match[1]]), text)
            path.write_text(re.sub(r"(?s)<base64>(.*?)</base64>", encoded, text))
        else:
            path.mkdir(parents=True)
        path.chmod(int(entry["mode"], 8))


def _sign_again(pem, keys):
    old = x509.load_pem_x509_certificate(pem.encode())
    issuer = old.extensions.get_extension_for_class(x509.AuthorityKeyIdentifier).value
    public_key = keys[key_id(old.public_key())].public_key()
    issuer_key = keys[issuer.key_identifier.hex()]
    start = datetime.now(UTC) - timedelta(minutes=5)
    end = start + (old.not_valid_after_utc - old.not_valid_before_utc)
    new = x509.CertificateBuilder(old.issuer, old.subject, public_key, old.serial_number)
    new = new.not_valid_before(start).not_valid_after(end)
    identifiers = {
        x509.SubjectKeyIdentifier: x509.SubjectKeyIdentifier.from_public_key(public_key),
        type(issuer): issuer.from_issuer_public_key(issuer_key.public_key()),
    }
    for extension in old.extensions:
        value = identifiers.get(type(extension.value), extension.value)
        new = new.add_extension(value, extension.critical)
    return new.sign(issuer_key, old.signature_hash_algorithm).public_bytes(Encoding.PEM).decode()
