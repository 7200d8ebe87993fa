"""Reading kubeconfigs as kubectl does."""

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
from urllib.parse import urlsplit

import yaml

from ..certs.contexts import CertificateError, client_context
from ..errors import ConfigError
from ..settings import default_state_dir
from .http import Endpoint

# Ignoring one of these user fields would send requests under a different identity.
_UNSUPPORTED = ("auth-provider", "username", "as", "as-groups", "as-uid")


@dataclass(frozen=True)
class Section:
    """A cluster, user or context entry. Its relative paths start from the folder of `source`."""

    fields: dict[str, Any]
    source: Path

    def pem(self, name: str) -> bytes | None:
        """The decoded field `NAME-data`, else the contents of the file that `NAME` points to."""
        if data := self.fields.get(f"{name}-data"):
            return base64.b64decode(data)
        path = self.fields.get(name)
        return (self.source.parent / path).read_bytes() if path else None


@dataclass(frozen=True)
class Kubeconfig:
    """The cluster, user and namespace of one kubeconfig context."""

    cluster: Section
    user: Section
    namespace: str

    def endpoint(self) -> Endpoint:
        """Read the credentials afresh. This blocks, and may run the user's exec plugin."""
        cluster, user = self.cluster, self.user
        for name in _UNSUPPORTED:
            if user.fields.get(name):
                raise ConfigError(
                    f"{user.source}: the user's {name!r} is not supported; "
                    "use a certificate, a token or an exec plugin"
                )
        try:
            url = cluster.fields["server"].strip()
            url = url if "://" in url else f"https://{url}"
            _check_url(url, ("https", "http"))
            token = user.fields.get("token")
            if path := user.fields.get("tokenFile"):
                token = (user.source.parent / path).read_text().strip()
            certificate, key = user.pem("client-certificate"), user.pem("client-key")
            if user.fields.get("exec") and not (token or certificate):
                granted = _run_plugin(user, cluster)
                token = granted.get("token")
                certificate = granted.get("clientCertificateData", "").encode()
                key = granted.get("clientKeyData", "").encode()
            tls: ssl.SSLContext | None = None
            if not url.startswith("http://"):
                verify = cluster.fields.get("insecure-skip-tls-verify") is not True
                ca = cluster.pem("certificate-authority")
                tls = client_context(ca, certificate, key, verify=verify)
            if proxy := cluster.fields.get("proxy-url") or _proxy_from_environment(url):
                _check_url(proxy, ("http",))
        except KeyError as error:
            raise ConfigError(f"{cluster.source}: {error} is missing") from None
        except (OSError, ValueError, TypeError, AttributeError, CertificateError) as error:
            raise ConfigError(f"{cluster.source}: {error}") from None
        headers = {"Authorization": f"Bearer {token}".strip()} if token and tls else {}
        return Endpoint(url, tls, headers, cluster.fields.get("tls-server-name"), proxy)


def load_kubeconfig(
    path: str | os.PathLike[str] | None = None, context: str | None = None
) -> Kubeconfig:
    """Load `context`, or the current context, from the kubeconfig at `path`.

    Without `path`, merge the files in `$KUBECONFIG`. Failing that, use `~/.kube/config`, and
    then the kubeconfig that a local `streamsrv serve` wrote.
    """
    paths = [Path(path)] if path else _default_paths()
    sections: dict[tuple[str, str], Section] = {}
    for source in paths:  # as in kubectl, the first file to define a name wins
        try:
            documents = yaml.load_all(source.read_bytes(), yaml.CSafeLoader)
            config, *more = [*filter(None, documents)] or [{}]
            if more:
                raise ValueError("it has several YAML documents; list the files in $KUBECONFIG")
            context = context or config.get("current-context")
            for kind in ("cluster", "user", "context"):
                for item in config.get(f"{kind}s") or []:
                    section = Section(dict(item.get(kind) or {}), source.absolute())
                    sections.setdefault((kind, str(item["name"])), section)
        except OSError as error:
            raise ConfigError(f"cannot read the kubeconfig {source}: {error.strerror}") from None
        except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
            why = " ".join(str(error).split())
            raise ConfigError(f"{source} is not a kubeconfig: {why}") from None

    def find(kind: str, name: object) -> Section:
        if section := sections.get((kind, str(name))):
            return section
        raise ConfigError(f"no {kind} named {name!r} in {', '.join(map(str, paths))}")

    if not context:
        raise ConfigError(f"{paths[0]} has no current context; name one with --context")
    chosen = find("context", context).fields
    user = find("user", chosen["user"]) if chosen.get("user") else Section({}, paths[0])
    namespace = str(chosen.get("namespace") or "default")
    return Kubeconfig(find("cluster", chosen.get("cluster")), user, namespace)


def _default_paths() -> Sequence[Path]:
    if named := [Path(part) for part in os.environ.get("KUBECONFIG", "").split(":") if part]:
        return [path for path in named if path.exists()] or named[:1]
    state_dir = Path(os.environ.get("STREAMSRV_STATE_DIR") or default_state_dir())
    for path in (Path.home() / ".kube/config", state_dir / "kubeconfig"):
        if path.exists():
            return [path]
    raise ConfigError("found no kubeconfig; pass --kubeconfig, or start `streamsrv serve`")


def _check_url(url: str, schemes: Sequence[str]) -> None:
    parts = urlsplit(url)
    if parts.scheme not in schemes or not parts.hostname or parts.port == 0:
        shown = url.replace(parts.netloc, parts.netloc.rpartition("@")[2])
        raise ValueError(f"{shown!r} is not a URL of the form {schemes[0]}://HOST[:PORT]")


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
    program = plugin["command"]
    if "/" in program:
        program = str(user.source.parent / program)
    interactive = plugin.get("interactiveMode") != "Never" and os.isatty(0)
    info = {"apiVersion": plugin.get("apiVersion"), "kind": "ExecCredential"}
    env = {item["name"]: item["value"] for item in plugin.get("env") or []}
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
        return dict(json.loads(done.stdout)["status"])
    except OSError as error:
        why = f"{error.strerror}. {plugin.get('installHint', '')}"
    except subprocess.CalledProcessError as error:
        why = f"it exited with code {error.returncode}"
    except subprocess.TimeoutExpired:
        why = "it did not finish within 60 s"
    except (ValueError, KeyError, TypeError):
        why = "it printed no ExecCredential"
    raise ConfigError(f"the credential plugin {program} failed: {' '.join(why.split())}")


def _cluster_info(cluster: Section) -> dict[str, Any]:
    names = ("server", "tls-server-name", "insecure-skip-tls-verify", "proxy-url")
    info = {name: cluster.fields[name] for name in names if name in cluster.fields}
    if ca := cluster.pem("certificate-authority"):
        info["certificate-authority-data"] = base64.b64encode(ca).decode()
    for item in cluster.fields.get("extensions") or []:
        if item["name"] == "client.authentication.k8s.io/exec":
            info["config"] = item["extension"]
    return info
