"""Writing a self-contained kubeconfig."""

import base64

import yaml


def render(
    url: str, ca: bytes, user: str, certificate: bytes, key: bytes, server_name: str | None = None
) -> bytes:
    def embedded(pem: bytes) -> str:
        return base64.b64encode(pem).decode()

    cluster = {"server": url, "certificate-authority-data": embedded(ca)}
    if server_name:
        cluster["tls-server-name"] = server_name
    credentials = {
        "client-certificate-data": embedded(certificate),
        "client-key-data": embedded(key),
    }
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "streamsrv", "cluster": cluster}],
        "users": [{"name": user, "user": credentials}],
        "contexts": [{"name": "streamsrv", "context": {"cluster": "streamsrv", "user": user}}],
        "current-context": "streamsrv",
    }
    return yaml.safe_dump(config, sort_keys=False).encode()
