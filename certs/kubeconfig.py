"""Writing self-contained kubeconfigs."""

import base64
from collections.abc import Mapping, Sequence

import yaml


def render(
    url: str, ca: bytes, user: str, certificate: bytes, key: bytes, server_name: str | None = None
) -> bytes:
    cluster = {"server": url, "certificate-authority-data": _embedded(ca)}
    if server_name:
        cluster["tls-server-name"] = server_name
    credentials = {
        "client-certificate-data": _embedded(certificate),
        "client-key-data": _embedded(key),
    }
    return _render({"streamsrv": cluster}, user, credentials)


def render_for_webhook(
    urls: Sequence[str], ca: bytes, token: str, server_name: str | None = None
) -> bytes:
    """A node's `--identity-kubeconfig`, with a context for each replica."""
    common = {"certificate-authority-data": _embedded(ca)}
    if server_name:
        common["tls-server-name"] = server_name
    clusters = {f"replica-{number}": {"server": url} | common for number, url in enumerate(urls)}
    return _render(clusters, "node", {"token": token})


def _render(
    clusters: Mapping[str, Mapping[str, str]], user: str, credentials: Mapping[str, str]
) -> bytes:
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": name, "cluster": cluster} for name, cluster in clusters.items()],
        "users": [{"name": user, "user": credentials}],
        "contexts": [
            {"name": name, "context": {"cluster": name, "user": user}} for name in clusters
        ],
        "current-context": next(iter(clusters)),
    }
    return yaml.safe_dump(config, sort_keys=False).encode()


def _embedded(pem: bytes) -> str:
    return base64.b64encode(pem).decode()
