"""Running a kubeconfig's exec credential plugin, if the user's kuberc allows it."""

import base64
import json
import math
import os
import shutil
import subprocess
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from streamsrv.common.documents import load_documents
from streamsrv.common.errors import ConfigError, describe
from .section import Section, required

_TIMEOUT = 60  # for a plugin that has no user to wait for


class Granted(NamedTuple):
    """The `status` of an ExecCredential. What it lacks is empty."""

    token: str
    certificate: bytes
    key: bytes
    expires: float


def find_kuberc(named: Path | None) -> Path | None:
    """kubectl's preferences. A file that the user has named must exist."""
    variable = os.environ.get("KUBERC")
    if variable == "off" or os.environ.get("KUBECTL_KUBERC") == "false":
        return None
    if not (path := named or variable):
        path = os.path.expanduser("~/.kube/kuberc")
        return Path(path) if os.path.exists(path) else None
    if not os.path.exists(path):
        raise ConfigError(f"there is no kuberc {path}")
    return Path(path).absolute()


def run_plugin(user: Section, cluster: Section, kuberc: Path | None) -> Granted:
    plugin = user.fields["exec"]
    with user.naming_errors():
        program = required(plugin, "command")
    if "/" in program:
        program = os.path.normpath(user.source.parent / program)
    if kuberc:
        _check_policy(kuberc, program)
    interactive = plugin.get("interactiveMode") != "Never" and os.isatty(0)
    info = {"apiVersion": plugin.get("apiVersion"), "kind": "ExecCredential"}
    env = {item["name"]: item.get("value") or "" for item in plugin.get("env") or []}
    spec: dict[str, object] = {"interactive": interactive}
    if plugin.get("provideClusterInfo"):
        with cluster.naming_errors():
            spec["cluster"] = _cluster_info(cluster)
    env["KUBERNETES_EXEC_INFO"] = json.dumps({**info, "spec": spec})
    try:
        done = subprocess.run(
            [program, *(plugin.get("args") or [])],
            env=os.environ | env,
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            timeout=None if interactive else _TIMEOUT,
            check=True,
        )
        return _granted(load_documents(done.stdout)[0]["status"])
    except OSError as error:
        why = f"{error.strerror}. {plugin.get('installHint', '')}"
    except subprocess.CalledProcessError as error:
        why = f"it exited with code {error.returncode}"
    except subprocess.TimeoutExpired:
        why = f"it did not finish within {_TIMEOUT} s"
    except (ConfigError, LookupError, TypeError, AttributeError, ValueError):
        why = "it printed no ExecCredential"
    raise ConfigError(f"the credential plugin {program} failed: {' '.join(why.split())}")


def _granted(status: dict[str, Any]) -> Granted:
    names = "token", "clientCertificateData", "clientKeyData", "expirationTimestamp"
    token, certificate, key, time = (status.get(name) or "" for name in names)
    expires = datetime.fromisoformat(time).timestamp() if time else math.inf
    return Granted(token.strip(), certificate.encode(), key.encode(), expires)


def _check_policy(kuberc: Path, program: str) -> None:
    """Unlike kubectl, this refuses if the file cannot be read, since it may hold a policy."""
    try:
        found = [d for d in load_documents(kuberc.read_bytes()) if d.get("kind") == "Preference"]
        preference = found[0] if found else {}
        policy = preference.get("credentialPluginPolicy") or "AllowAll"
        entries = preference.get("credentialPluginAllowlist")
        allowed = [entry.get("command") or entry["name"] for entry in entries or []]
        # kubectl compares the paths that the names lead to, and follows no link.
        is_listed = (shutil.which(program) or program) in [*allowed, *map(shutil.which, allowed)]
    except (OSError, ConfigError) as error:
        raise ConfigError(f"cannot read the kuberc {kuberc}: {describe(error)}") from None
    except (LookupError, TypeError, AttributeError):
        raise ConfigError(f"{kuberc} is not a kuberc") from None
    if entries is not None and policy != "Allowlist":
        raise ConfigError(f"{kuberc}: credentialPluginAllowlist needs the policy Allowlist")
    if policy != "AllowAll" and not is_listed:
        raise ConfigError(
            f"the credential plugin {program} is not allowed: "
            f"credentialPluginPolicy is {policy} in {kuberc}"
        )


def _cluster_info(cluster: Section) -> dict[str, Any]:
    names = ("server", "tls-server-name", "insecure-skip-tls-verify", "proxy-url")
    info = {name: cluster.fields[name] for name in names if name in cluster.fields}
    if ca := cluster.pem("certificate-authority"):
        info["certificate-authority-data"] = base64.b64encode(ca).decode()
    for item in cluster.fields.get("extensions") or []:
        if item["name"] == "client.authentication.k8s.io/exec":
            info["config"] = item.get("extension")
    return info
