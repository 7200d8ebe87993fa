"""Reading kubeconfigs as kubectl does."""

import base64
import json
import os
import ssl
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..certs.contexts import CertificateError, client_context
from ..errors import ConfigError
from ..settings import default_state_dir
from .http import Endpoint


@dataclass(frozen=True)
class Section:
    """A cluster, user or context, and the file whose folder its paths start from."""

    fields: dict[str, Any]
    source: Path

    def pem(self, name: str) -> bytes | None:
        if data := self.fields.get(f"{name}-data"):
            return base64.b64decode(data)
        path = self.fields.get(name)
        return (self.source.parent / path).read_bytes() if path else None


@dataclass(frozen=True)
class Kubeconfig:
    """One context of a kubeconfig."""

    cluster: Section
    user: Section
    namespace: str

    def endpoint(self) -> Endpoint:
        """Reads the credentials afresh, running the user's exec plugin if there is one."""
        cluster, user = self.cluster, self.user
        try:
            url = cluster.fields["server"]
            token = user.fields.get("token")
            if path := user.fields.get("tokenFile"):
                token = (user.source.parent / path).read_text().strip()
            certificate, key = user.pem("client-certificate"), user.pem("client-key")
            if user.fields.get("exec") and not (token or certificate):
                granted = _run_plugin(user)
                token = granted.get("token")
                certificate = granted.get("clientCertificateData", "").encode()
                key = granted.get("clientKeyData", "").encode()
            tls: ssl.SSLContext | None = None
            if not url.startswith("http://"):
                verify = not cluster.fields.get("insecure-skip-tls-verify")
                ca = cluster.pem("certificate-authority")
                tls = client_context(ca, certificate, key, verify=verify)
        except KeyError as error:
            raise ConfigError(f"{cluster.source}: {error} is missing") from None
        except (OSError, ValueError, TypeError, AttributeError, CertificateError) as error:
            raise ConfigError(f"{cluster.source}: {error}") from None
        headers = {"Authorization": f"Bearer {token}"} if token and tls else {}
        url = url if "://" in url else f"https://{url}"
        return Endpoint(url, tls, headers, cluster.fields.get("tls-server-name"))


def load_kubeconfig(
    path: str | os.PathLike[str] | None = None, context: str | None = None
) -> Kubeconfig:
    """Without `path`: those in `$KUBECONFIG`, else `~/.kube/config`, else the local server's."""
    paths = [Path(path)] if path else _default_paths()
    sections: dict[tuple[str, str], Section] = {}
    for source in paths:  # the first file to set a thing wins
        try:
            config = yaml.load(source.read_bytes(), yaml.CSafeLoader) or {}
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
    return Kubeconfig(
        find("cluster", chosen.get("cluster")), user, chosen.get("namespace") or "default"
    )


def _default_paths() -> Sequence[Path]:
    if named := [Path(part) for part in os.environ.get("KUBECONFIG", "").split(":") if part]:
        return [path for path in named if path.exists()] or named[:1]
    state_dir = Path(os.environ.get("STREAMSRV_STATE_DIR") or default_state_dir())
    for path in (Path.home() / ".kube/config", state_dir / "kubeconfig"):
        if path.exists():
            return [path]
    raise ConfigError("found no kubeconfig; pass --kubeconfig, or start `streamsrv serve`")


def _run_plugin(user: Section) -> dict[str, Any]:
    plugin = user.fields["exec"]
    program = plugin["command"]
    if "/" in program:
        program = str(user.source.parent / program)
    interactive = plugin.get("interactiveMode") != "Never" and os.isatty(0)
    info = {"apiVersion": plugin.get("apiVersion"), "kind": "ExecCredential"}
    env = {item["name"]: item["value"] for item in plugin.get("env") or []}
    env["KUBERNETES_EXEC_INFO"] = json.dumps({**info, "spec": {"interactive": interactive}})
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
