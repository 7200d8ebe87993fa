"""Finding and reading kubeconfigs as kubectl does."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from streamsrv.common.documents import load_documents
from streamsrv.common.errors import ConfigError
from streamsrv.common.values import default_state_dir, join_address
from .context import Kubeconfig, Section
from .fields import check_types

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


@dataclass(frozen=True)
class Overrides:
    """kubectl's flags that take the place of a kubeconfig's fields."""

    server: str | None = None
    token: str | None = field(default=None, repr=False)
    certificate_authority: Path | None = None

    def apply(self, config: Kubeconfig) -> Kubeconfig:
        cluster, user = dict(config.cluster.fields), config.user.fields
        if self.server:
            cluster["server"] = self.server
        if self.certificate_authority:
            cluster["certificate-authority"] = str(self.certificate_authority.absolute())
            cluster["certificate-authority-data"] = cluster["insecure-skip-tls-verify"] = None
        if self.token:  # a server would prefer a client certificate, so none is sent
            impersonation = {key: user[key] for key in user if key.partition("-")[0] == "as"}
            user = impersonation | {"token": self.token}
        return Kubeconfig(
            replace(config.cluster, fields=cluster),
            replace(config.user, fields=user),
            config.namespace,
        )


def load_kubeconfig(
    path: str | os.PathLike[str] | None = None,
    context: str | None = None,
    overrides: Overrides = Overrides(),  # it is frozen
) -> Kubeconfig:
    """Load `context`, or the current context, from the kubeconfig at `path`.

    Without `path`, merge the files in `$KUBECONFIG`. Failing that, use `~/.kube/config`, then the
    kubeconfig that a local `streamsrv serve` wrote, and then the service account of our own pod.
    """
    paths = [Path(path)] if path else _users_paths()
    if overrides.server and not context and not _has_current_context(paths, bool(path)):
        nothing = Section({}, Path("--server"))
        return overrides.apply(Kubeconfig(nothing, nothing, "default"))
    if paths := paths or _local_servers_paths():
        return overrides.apply(_merge(paths, context))
    if not context and (config := _service_account()):
        return overrides.apply(config)
    raise ConfigError("found no kubeconfig; pass --kubeconfig, or start `streamsrv serve`")


def load_contexts(path: Path) -> list[Kubeconfig]:
    """Every context of one kubeconfig. There is at least one."""
    names = [item.get("name") for item in filter(None, _read(path).get("contexts") or [])]
    return [_merge([path], name) for name in names or [None]]


def _has_current_context(paths: Sequence[Path], must_exist: bool) -> bool:
    return any(_read(p).get("current-context") for p in paths if must_exist or os.path.exists(p))


def _merge(paths: Sequence[Path], context: str | None) -> Kubeconfig:
    sections: dict[tuple[str, str], Section] = {}
    for source in paths:  # as in kubectl, the first file to define a name wins
        config = _read(source)
        context = context or config.get("current-context")
        for kind in ("cluster", "user", "context"):
            for item in filter(None, config.get(f"{kind}s") or []):
                section = Section(item.get(kind) or {}, source.absolute())
                sections.setdefault((kind, str(item.get("name") or "")), section)

    def find(kind: str, name: object) -> Section:
        if section := sections.get((kind, str(name))):
            return section
        raise ConfigError(f"no {kind} named {name!r} in {', '.join(map(str, paths))}")

    if not context:
        raise ConfigError(f"{paths[0]} has no current context; name one with --context")
    chosen = find("context", context).fields
    user = sections.get(("user", str(chosen.get("user") or ""))) or Section({}, paths[0])
    namespace = str(chosen.get("namespace") or "default")
    return Kubeconfig(find("cluster", chosen.get("cluster")), user, namespace)


def _read(source: Path) -> dict[str, Any]:
    """The first document of a file, which is all that kubectl reads, with its types checked."""
    try:
        config: dict[str, Any] = next(iter(load_documents(source.read_bytes())), {})
        check_types(config)
    except OSError as error:
        raise ConfigError(f"cannot read the kubeconfig {source}: {error.strerror}") from None
    except ConfigError as error:
        raise ConfigError(f"{source} is not a kubeconfig: {error}") from None
    return config


def _users_paths() -> Sequence[Path]:
    if named := [Path(part) for part in os.environ.get("KUBECONFIG", "").split(os.pathsep) if part]:
        return [path for path in named if os.path.exists(path)] or named[:1]
    return _if_exists(Path(os.path.expanduser("~/.kube/config")))


def _local_servers_paths() -> Sequence[Path]:
    with suppress(RuntimeError):  # a pod's user often has no home
        state_dir = Path(os.environ.get("STREAMSRV_STATE_DIR") or default_state_dir())
        return _if_exists(state_dir / "kubeconfig")
    return []


def _if_exists(path: Path) -> Sequence[Path]:
    return [path] if os.path.exists(path) else []  # `Path.exists` raises if it may not look


def _service_account() -> Kubeconfig | None:
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{name}", "") for name in ("HOST", "PORT"))
    token = SERVICE_ACCOUNT / "token"
    if not (host and port.isdecimal() and os.path.exists(token)):
        return None
    namespace = ""
    with suppress(OSError):
        namespace = (SERVICE_ACCOUNT / "namespace").read_text().strip()
    server = f"https://{join_address(host, int(port))}"
    cluster = Section({"server": server, "certificate-authority": "ca.crt"}, token)
    return Kubeconfig(cluster, Section({"tokenFile": "token"}, token), namespace or "default")
