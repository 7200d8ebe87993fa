"""Pod manifests, as far as they apply to local processes, and their checks."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from streamsrv.common.errors import ConfigError
from streamsrv.server.runtime.storage import ephemeral_storage_limit
from .rights import Rights, check_pod_context, rights_of

# Names become parts of file paths, so these patterns also prevent path traversal.
_Label = Annotated[str, msgspec.Meta(pattern=r"^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?\Z")]
_Subdomain = Annotated[str, msgspec.Meta(pattern=r"^[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?\Z")]
_Text = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*\Z")]
_Object = dict[str, Any]
_EMPTY_MEANS_UNSET = ("namespace", "restartPolicy", "hostname", "subdomain", "protocol")
_KEY = re.compile(r"metadata\.(labels|annotations)\['.+'\]")  # empty if the pod lacks that key


class _ManifestStruct(msgspec.Struct, rename="camel", frozen=True, kw_only=True):
    """The base of the records below: immutable, and with camelCase keys in the manifest."""


class EnvVar(_ManifestStruct, frozen=True):
    """An entry of a container's `env`."""

    name: Annotated[str, msgspec.Meta(pattern=r"^[^=\x00]+\Z")]
    value: _Text = ""
    value_from: _Object = {}


class ContainerPort(_ManifestStruct, frozen=True):
    """An entry of a container's `ports`."""

    container_port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    name: str = ""
    protocol: Literal["TCP", "UDP", "SCTP"] = "TCP"


class ContainerSpec(_ManifestStruct, frozen=True):
    """An entry of `spec.containers` or `spec.initContainers`."""

    name: _Label
    image: str = ""
    command: list[_Text] = []
    args: list[_Text] = []
    env: list[EnvVar] = []
    env_from: list[_Object] = []
    working_dir: _Text = ""
    stdin: bool = False
    stdin_once: bool = False
    tty: bool = False
    restart_policy: str = ""  # "Always" makes an init container a sidecar
    ports: list[ContainerPort] = []
    security_context: _Object = {}


class PodSpec(_ManifestStruct, frozen=True):
    """A pod's `spec`."""

    containers: Annotated[list[ContainerSpec], msgspec.Meta(min_length=1)]
    init_containers: list[ContainerSpec] = []
    restart_policy: Literal["Always", "OnFailure", "Never"] = "Always"
    termination_grace_period_seconds: Annotated[int, msgspec.Meta(ge=0)] = 30
    security_context: _Object = {}
    node_name: str = ""
    service_account_name: _Text = "default"
    hostname: _Label | None = None
    subdomain: _Label | None = None  # only the cluster's DNS acts on it


class Metadata(_ManifestStruct, frozen=True):
    """A pod's `metadata`."""

    name: _Subdomain
    namespace: _Label = "default"
    uid: Annotated[str, msgspec.Meta(pattern=r"^[-0-9A-Za-z]{0,64}\Z")] = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class Manifest(_ManifestStruct, frozen=True):
    """One Pod manifest. Create it with `parse_manifest`, which also checks it."""

    metadata: Metadata
    spec: PodSpec
    ephemeral_storage_limit: int | None = None  # worked out from the spec

    @property
    def key(self) -> tuple[str, str]:
        return self.metadata.namespace, self.metadata.name

    @property
    def hostname(self) -> str:
        return self.spec.hostname or self.metadata.name[:63].rstrip("-.")

    @property
    def all_containers(self) -> list[ContainerSpec]:
        return self.spec.init_containers + self.spec.containers

    def rights(self, container: ContainerSpec) -> Rights:
        return rights_of(self.spec.security_context, container.security_context)


def parse_manifest(document: Mapping[str, Any]) -> Manifest:
    """Check and convert one Pod object. Raises `ConfigError`, which names the bad field."""
    document = without_unset(document)
    try:
        manifest = msgspec.convert(document, Manifest)
    except msgspec.ValidationError as error:
        why, _, where = str(error).partition(" - at ")
        field = where.rpartition("$.")[2].strip("`")
        if "matching regex" in why:
            why = "not a valid name" if field.startswith("meta") or "name" in field else "has a NUL"
            if why != "has a NUL" and ".env[" not in field:
                why += "; use lower-case letters, digits and -"
        elif why.startswith("Expected `str`, got") and not why.endswith(("object`", "array`")):
            why += "; put it in quotes"
        raise ConfigError(f"{field}: {why}" if field else why) from None
    check_pod_context(manifest.spec.security_context)
    names: set[str] = set()
    for group, containers in (
        ("initContainers", manifest.spec.init_containers),
        ("containers", manifest.spec.containers),
    ):
        for index, container in enumerate(containers):
            try:
                _check(manifest, container, names)
            except ConfigError as error:
                raise ConfigError(f"spec.{group}[{index}].{error}") from None
            names.add(container.name)
    limit = ephemeral_storage_limit(document["spec"])
    return msgspec.structs.replace(manifest, ephemeral_storage_limit=limit)


def _check(manifest: Manifest, container: ContainerSpec, other_names: set[str]) -> None:
    if container.name in other_names:
        raise ConfigError(f"name: {container.name!r} is used twice")
    if not container.command + container.args:
        raise ConfigError("command: required, since there is no image to supply one")
    if container.env_from:
        raise ConfigError("envFrom: there are no ConfigMaps or Secrets here; use env")
    environment(manifest, container, ip="")
    manifest.rights(container)


def without_unset(value: Any, key: str = "") -> Any:
    """Kubernetes reads a null as a field left out, and in a map of texts as an empty text."""
    if isinstance(value, list):
        return [without_unset(item) for item in value]
    if not isinstance(value, dict):
        return value
    if key in ("labels", "annotations"):
        return {name: "" if text is None else text for name, text in value.items()}
    return {
        name: without_unset(item, name)
        for name, item in value.items()
        if item is not None and not (item == "" and name in _EMPTY_MEANS_UNSET)
    }


def environment(manifest: Manifest, container: ContainerSpec, ip: str) -> dict[str, str]:
    """The container's own variables, with references resolved."""
    metadata = manifest.metadata
    fields = {
        "metadata.name": metadata.name,
        "metadata.namespace": metadata.namespace,
        "metadata.uid": metadata.uid,
        "spec.nodeName": manifest.spec.node_name,
        "spec.serviceAccountName": manifest.spec.service_account_name,
        **dict.fromkeys(("status.podIP", "status.podIPs", "status.hostIP", "status.hostIPs"), ip),
        **{f"metadata.labels['{key}']": value for key, value in metadata.labels.items()},
        **{f"metadata.annotations['{key}']": value for key, value in metadata.annotations.items()},
    }
    variables: dict[str, str] = {}
    for index, variable in enumerate(container.env):
        match variable.value_from:
            case {"fieldRef": {"fieldPath": str(path)}} if path in fields or _KEY.fullmatch(path):
                variables[variable.name] = fields.get(path, "")
            case source if source:
                raise ConfigError(
                    f"env[{index}].valueFrom: only a fieldRef to the pod's metadata, node or "
                    "address can be resolved here"
                )
            case _:
                variables[variable.name] = expand(variable.value, variables)
    return variables


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Expand `$(NAME)` as Kubernetes does: `$$` gives `$`, and an unknown name is left as it is."""
    return re.sub(
        r"\$(?:\$|\(([^)]*)\))",
        lambda found: "$" if found[1] is None else variables.get(found[1], found[0]),
        text,
    )
