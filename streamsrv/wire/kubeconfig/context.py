"""A kubeconfig's context, and the server and credentials that it stands for."""

import base64
import ipaddress
import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from streamsrv.certs.contexts import client_context
from streamsrv.wire.remote.http import PROXY_PORTS, Endpoint
from .credentials import versions_of
from .plugin import run_plugin
from .section import Section, required

_CREDENTIAL_FILES = "tokenFile", "client-certificate", "client-key"


@dataclass(frozen=True)
class Kubeconfig:
    """The cluster, user and namespace of one kubeconfig context."""

    cluster: Section
    user: Section
    namespace: str
    kuberc: Path | None = None  # the file that may forbid the user's plugin

    def endpoint(self) -> Endpoint:
        """Read the credentials afresh. This blocks, and may run the user's exec plugin."""
        cluster, user = self.cluster, self.user
        paths = [cluster.path("certificate-authority"), *map(user.path, _CREDENTIAL_FILES)]
        files = versions_of(filter(None, paths))
        with user.naming_errors():
            authorization, impersonation = _authorization(user), _impersonation(user.fields)
            certificate, key = user.pem("client-certificate"), user.pem("client-key")
        expires = math.inf
        if user.fields.get("exec") and not (authorization or certificate):
            token, certificate, key, expires = run_plugin(user, cluster, self.kuberc)
            authorization = token and f"Bearer {token}"
        with cluster.naming_errors():
            ca = cluster.pem("certificate-authority")
            verify = cluster.fields.get("insecure-skip-tls-verify") is not True
            url = required(cluster.fields, "server").strip()
            if "://" not in url:
                needs_tls = ca or certificate or authorization or not verify
                url = f"https://{url}" if needs_tls else f"http://{url}"
            _check_url("server", url, ("https", "http"))
            new_context = partial(client_context, ca, certificate, key, verify=verify)
            tls = None if url.startswith("http://") else new_context()
            proxy, proxy_tls = self.proxy_for(url), None
            if urlsplit(proxy or "").scheme == "https":
                proxy_tls = new_context()  # as in kubectl
                proxy_tls.load_default_certs()
        headers = [("Authorization", authorization.strip())] if authorization and tls else []
        name = cluster.fields.get("tls-server-name")
        return Endpoint(
            url, tls, headers + impersonation, name, proxy, proxy_tls, expires=expires, files=files
        )

    def proxy_for(self, url: str) -> str | None:
        """Raises `ValueError`."""
        if proxy := self.cluster.fields.get("proxy-url") or _proxy_from_environment(url):
            _check_url("proxy-url", proxy, [*PROXY_PORTS])
        return proxy


def _authorization(user: Section) -> str | None:
    fields = user.fields
    token, field = fields.get("token"), "token"
    if path := user.path("tokenFile"):
        try:
            token, field = path.read_text("utf-8-sig", "replace").strip(), "tokenFile"
        except OSError:
            if not token:
                raise
    if provider := fields.get("auth-provider"):
        if provider.get("name") != "oidc":  # kubectl has no other, either
            raise ValueError("auth-provider: only oidc is supported; use an exec plugin")
        if not token:
            token, field = required(provider.get("config") or {}, "id-token"), "id-token"
    if token:
        if not re.fullmatch("[ -~]*", str(token).strip()):
            raise ValueError(f"{field}: it has a line break, or a character that is not ASCII")
        return f"Bearer {token}"
    if name := fields.get("username"):
        password = fields.get("password") or ""
        return "Basic " + base64.b64encode(f"{name}:{password}".encode()).decode()
    return None


def _impersonation(user: dict[str, Any]) -> list[tuple[str, str]]:
    values = {"User": [user.get("as")], "Uid": [user.get("as-uid")], "Group": user.get("as-groups")}
    values |= {f"Extra-{quote(k, '')}": v for k, v in (user.get("as-user-extra") or {}).items()}
    headers = [(f"Impersonate-{name}", v) for name in values for v in values[name] or [] if v]
    if headers and not user.get("as"):
        raise ValueError("as-groups, as-uid and as-user-extra need a user in `as`")
    return headers


def _check_url(name: str, url: str, schemes: Sequence[str]) -> None:
    parts = urlsplit(url)
    if parts.scheme not in schemes or not parts.hostname or parts.port == 0 or not url.isascii():
        shown = url.replace(parts.netloc, parts.netloc.rpartition("@")[2])
        raise ValueError(f"{name}: {shown!r} is not of the form {'|'.join(schemes)}://HOST[:PORT]")


def _proxy_from_environment(url: str) -> str | None:
    """Choose a proxy by Go's rules.

    A loopback address is never proxied, and `NO_PROXY` may list domains, addresses and CIDR ranges.
    """

    def variable(name: str) -> str:
        return os.environ.get(name.upper()) or os.environ.get(name) or ""

    def covers(entry: str) -> bool:
        with suppress(ValueError):
            return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
        return entry in ("*", parts.netloc) or f".{host}".endswith(f".{entry.lstrip('*.')}")

    parts = urlsplit(url)
    host, proxy = parts.hostname or "", variable(f"{parts.scheme}_proxy")
    direct = ["localhost", "127.0.0.0/8", "::1", *variable("no_proxy").replace(",", " ").split()]
    if not proxy or any(map(covers, direct)):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
