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
from .context import Kubeconfig
from .fields import check_types
from .plugin import find_kuberc
from .section import Section

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """kubectl's flags that choose a kubeconfig's entries, or take the place of their fields."""

    cluster: str | None = None
    kube_user: str | None = None
    kuberc: Path | None = None
    server: str | None = None
    tls_server_name: str | None = None
    certificate_authority: Path | None = None
    insecure_skip_tls_verify: bool = False
    token: str | None = field(default=None, repr=False)
    client_certificate: Path | None = None
    client_key: Path | None = None
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    as_user: str | None = None
    as_uid: str | None = None
    as_group: Sequence[str] = ()
    as_user_extra: Sequence[tuple[str, str]] = ()

    def apply(self, config: Kubeconfig) -> Kubeconfig:
        return Kubeconfig(
            replace(config.cluster, fields=self._cluster_fields(dict(config.cluster.fields))),
            replace(config.user, fields=self._user_fields(dict(config.user.fields))),
            config.namespace,
            find_kuberc(self.kuberc),
        )

    def _cluster_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        if self.server or self.tls_server_name:  # the name of one server does not fit another
            fields["server"] = self.server or fields.get("server")
            fields["tls-server-name"] = self.tls_server_name
        if self.certificate_authority and self.insecure_skip_tls_verify:
            raise ConfigError("use either --certificate-authority or --insecure-skip-tls-verify")
        if self.certificate_authority or self.insecure_skip_tls_verify:
            fields |= _file_fields("certificate-authority", self.certificate_authority)
            fields["insecure-skip-tls-verify"] = self.insecure_skip_tls_verify
        return fields

    def _user_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        if self.token:  # a server would prefer a client certificate, so none is sent
            fields = {key: fields[key] for key in fields if key.partition("-")[0] == "as"}
        if self.client_certificate:
            fields |= _file_fields("client-certificate", self.client_certificate)
        if self.client_key:
            fields |= _file_fields("client-key", self.client_key)
        extra: dict[str, list[str]] = {}
        for key, value in self.as_user_extra:
            extra.setdefault(key, []).append(value)
        given = {
            "token": self.token,
            "username": self.username,
            "password": self.password,
            "as": self.as_user,
            "as-uid": self.as_uid,
            "as-groups": self.as_group,
            "as-user-extra": extra,
        }
        return fields | {name: value for name, value in given.items() if value}


def _file_fields(name: str, path: Path | None) -> dict[str, str | None]:
    return {name: str(path.absolute()) if path else None, f"{name}-data": None}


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
    if overrides.server and not path:
        paths = [each for each in paths if os.path.exists(each)]
    elif not paths:
        paths = _local_servers_paths()
    if paths or overrides.server:
        return overrides.apply(_merge(paths, context, overrides))
    if not context and (config := _service_account()):
        return overrides.apply(config)
    raise ConfigError("found no kubeconfig; pass --kubeconfig, or start `streamsrv serve`")


def load_contexts(path: Path) -> list[Kubeconfig]:
    """Every context of one kubeconfig. There is at least one."""
    names = [item.get("name") for item in filter(None, _read(path).get("contexts") or [])]
    return [_merge([path], name, Overrides()) for name in names or [None]]


def _merge(paths: Sequence[Path], context: str | None, overrides: Overrides) -> Kubeconfig:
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
        raise ConfigError(f"no {kind} named {name!r} in {', '.join(map(str, paths)) or 'any file'}")

    if not (context or overrides.cluster or overrides.server):
        if not sections and (own := _service_account()):
            return own
        raise ConfigError(f"{paths[0]} has no current context; name one with --context")
    chosen = find("context", context).fields if context else {}
    cluster = user = Section({}, Path("the flags"))
    if context or overrides.cluster:
        cluster = find("cluster", overrides.cluster or chosen.get("cluster"))
    if overrides.kube_user:
        user = find("user", overrides.kube_user)
    else:
        user = sections.get(("user", str(chosen.get("user") or "")), user)
    return Kubeconfig(cluster, user, str(chosen.get("namespace") or _own_namespace()))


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


def _server_of_own_pod() -> str | None:
    """None outside a pod, and in one that has no service account."""
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{name}", "") for name in ("HOST", "PORT"))
    if host and port.isdecimal() and os.path.exists(SERVICE_ACCOUNT / "token"):
        return f"https://{join_address(host, int(port))}"
    return None


def _own_namespace() -> str:
    """The namespace where nothing names one, by client-go's rules."""
    namespace = None
    if _server_of_own_pod():
        with suppress(OSError):
            namespace = os.environ.get("POD_NAMESPACE")
            namespace = namespace or (SERVICE_ACCOUNT / "namespace").read_text().strip()
    return namespace or "default"


def _service_account() -> Kubeconfig | None:
    if not (server := _server_of_own_pod()):
        return None
    token = SERVICE_ACCOUNT / "token"
    cluster = Section({"server": server, "certificate-authority": "ca.crt"}, token)
    return Kubeconfig(cluster, Section({"tokenFile": "token"}, token), _own_namespace())
