"""A kubeconfig's context, and the server and credentials that it stands for."""

import base64
import ipaddress
import json
import os
import ssl
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from streamsrv.certs.contexts import CertificateError, client_context
from streamsrv.common.documents import load_documents
from streamsrv.common.errors import ConfigError, describe
from streamsrv.wire.remote.http import Endpoint


@dataclass(frozen=True)
class Section:
    """A cluster, user or context entry. Its relative paths start from the folder of `source`."""

    fields: dict[str, Any]
    source: Path

    def path(self, name: str) -> Path | None:
        """The file that the field `name` points to."""
        path = self.fields.get(name)
        return self.source.parent / path if path else None

    def pem(self, name: str) -> bytes | None:
        """The decoded field `NAME-data`, else the contents of the file that `NAME` points to."""
        if data := self.fields.get(f"{name}-data"):
            return base64.b64decode(data)
        path = self.path(name)
        return path.read_bytes() if path else None


@dataclass(frozen=True)
class Kubeconfig:
    """The cluster, user and namespace of one kubeconfig context."""

    cluster: Section
    user: Section
    namespace: str

    def endpoint(self) -> Endpoint:
        """Read the credentials afresh. This blocks, and may run the user's exec plugin."""
        cluster, user = self.cluster, self.user
        try:
            ca = cluster.pem("certificate-authority")
            verify = cluster.fields.get("insecure-skip-tls-verify") is not True
            authorization = _authorization(user)
            certificate, key = user.pem("client-certificate"), user.pem("client-key")
            if user.fields.get("exec") and not (authorization or certificate):
                granted = _run_plugin(user, cluster)
                authorization = granted.get("token") and f"Bearer {granted['token']}"
                certificate = granted.get("clientCertificateData", "").encode()
                key = granted.get("clientKeyData", "").encode()
            url = _required(cluster.fields, "server").strip()
            if "://" not in url:
                needs_tls = ca or certificate or authorization or not verify
                url = f"https://{url}" if needs_tls else f"http://{url}"
            _check_url("server", url, ("https", "http"))
            tls: ssl.SSLContext | None = None
            if not url.startswith("http://"):
                tls = client_context(ca, certificate, key, verify=verify)
            if proxy := cluster.fields.get("proxy-url") or _proxy_from_environment(url):
                _check_url("proxy-url", proxy, ("http", "socks5"))
            headers = [("Authorization", authorization.strip())] if authorization and tls else []
            headers += _impersonation(user.fields)
        except (OSError, ValueError, CertificateError) as error:
            raise ConfigError(f"{cluster.source}: {describe(error)}") from None
        return Endpoint(url, tls, headers, cluster.fields.get("tls-server-name"), proxy)


def _authorization(user: Section) -> str | None:
    fields = user.fields
    token = fields.get("token")
    if path := user.path("tokenFile"):
        try:
            token = path.read_text().strip()
        except OSError:
            if not token:
                raise
    if provider := fields.get("auth-provider"):
        if provider.get("name") != "oidc":  # kubectl has no other, either
            raise ValueError("auth-provider: only oidc is supported; use an exec plugin")
        token = token or _required(provider.get("config") or {}, "id-token")
    if token:
        return f"Bearer {token}"
    if name := fields.get("username"):
        password = fields.get("password") or ""
        return "Basic " + base64.b64encode(f"{name}:{password}".encode()).decode()
    return None


def _required(fields: dict[str, Any], name: str) -> str:
    if not fields.get(name):
        raise ValueError(f"{name!r} is missing")
    return str(fields[name])


def _impersonation(user: dict[str, Any]) -> list[tuple[str, str]]:
    values = {"User": [user.get("as")], "Uid": [user.get("as-uid")], "Group": user.get("as-groups")}
    values |= {f"Extra-{quote(k, '')}": v for k, v in (user.get("as-user-extra") or {}).items()}
    headers = [(f"Impersonate-{name}", v) for name in values for v in values[name] or [] if v]
    if headers and not user.get("as"):
        raise ValueError("as-groups, as-uid and as-user-extra need a user in `as`")
    return headers


def _check_url(name: str, url: str, schemes: Sequence[str]) -> None:
    parts = urlsplit(url)
    if parts.scheme not in schemes or not parts.hostname or parts.port == 0:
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


def _run_plugin(user: Section, cluster: Section) -> dict[str, Any]:
    """Run the user's exec credential plugin, and return the `status` of its ExecCredential."""
    plugin = user.fields["exec"]
    program = _required(plugin, "command")
    if "/" in program:
        program = str(user.source.parent / program)
    interactive = plugin.get("interactiveMode") != "Never" and os.isatty(0)
    info = {"apiVersion": plugin.get("apiVersion"), "kind": "ExecCredential"}
    env = {item["name"]: item.get("value") or "" for item in plugin.get("env") or []}
    spec: dict[str, object] = {"interactive": interactive}
    if plugin.get("provideClusterInfo"):
        spec["cluster"] = _cluster_info(cluster)
    env["KUBERNETES_EXEC_INFO"] = json.dumps({**info, "spec": spec})
    try:
        done = subprocess.run(
            [program, *(plugin.get("args") or [])],
            env=os.environ | env,
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            timeout=None if interactive else 60,
            check=True,
        )
        status = load_documents(done.stdout)[0]["status"]
        return {name: value for name, value in status.items() if isinstance(value, str)}
    except OSError as error:
        why = f"{error.strerror}. {plugin.get('installHint', '')}"
    except subprocess.CalledProcessError as error:
        why = f"it exited with code {error.returncode}"
    except subprocess.TimeoutExpired:
        why = "it did not finish within 60 s"
    except (ConfigError, LookupError, TypeError, AttributeError):
        why = "it printed no ExecCredential"
    raise ConfigError(f"the credential plugin {program} failed: {' '.join(why.split())}")


def _cluster_info(cluster: Section) -> dict[str, Any]:
    names = ("server", "tls-server-name", "insecure-skip-tls-verify", "proxy-url")
    info = {name: cluster.fields[name] for name in names if name in cluster.fields}
    if ca := cluster.pem("certificate-authority"):
        info["certificate-authority-data"] = base64.b64encode(ca).decode()
    for item in cluster.fields.get("extensions") or []:
        if item["name"] == "client.authentication.k8s.io/exec":
            info["config"] = item.get("extension")
    return info
