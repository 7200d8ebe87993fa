"""Loading and checking Pod manifests. Only the fields that apply to local processes are read."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import yaml

from ...errors import ConfigError

# Names become parts of file paths, so these patterns also prevent path traversal.
_Label = Annotated[str, msgspec.Meta(pattern=r"^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?\Z")]
_Subdomain = Annotated[str, msgspec.Meta(pattern=r"^[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?\Z")]
_Text = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*\Z")]
_Object = dict[str, Any]


class _ManifestStruct(msgspec.Struct, rename="camel", frozen=True, kw_only=True):
    """The base of the records below: immutable, and with camelCase keys in the manifest."""


class EnvVar(_ManifestStruct, frozen=True):
    """An entry of a container's `env`."""

    name: Annotated[str, msgspec.Meta(pattern=r"^[^=\x00]+\Z")]
    value: _Text = ""
    value_from: _Object = {}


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
    volume_mounts: list[_Object] = []


class PodSpec(_ManifestStruct, frozen=True):
    """A pod's `spec`."""

    containers: Annotated[list[ContainerSpec], msgspec.Meta(min_length=1)]
    init_containers: list[ContainerSpec] = []
    restart_policy: Literal["Always", "OnFailure", "Never"] = "Always"
    termination_grace_period_seconds: Annotated[int, msgspec.Meta(ge=0)] = 30
    node_name: str = ""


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

    @property
    def key(self) -> tuple[str, str]:
        return self.metadata.namespace, self.metadata.name

    @property
    def all_containers(self) -> list[ContainerSpec]:
        return self.spec.init_containers + self.spec.containers


class _Loader(yaml.CSafeLoader):
    """A safe YAML loader that notices a missing `---`, and leaves dates as strings."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # Without a `---` between two manifests, the second would silently replace the first.
        specs = [key for key, _ in node.value if key.value == "spec"]
        if len(specs) > 1:
            line = specs[1].start_mark.line + 1
            raise ConfigError(f"line {line}: a second spec; is a --- missing before this pod?")
        return super().construct_mapping(node, deep)


# kubectl reads an unquoted date as a string.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _json_values(data: bytes) -> Iterator[Any]:
    text, position = data.decode(json.detect_encoding(data)), 0
    while rest := text[position:].lstrip():
        value, position = json.JSONDecoder().raw_decode(text, len(text) - len(rest))
        yield value


def load_manifests(path: Path) -> list[Manifest]:
    try:
        data = path.read_bytes()
        documents = _json_values(data) if path.suffix == ".json" else yaml.load_all(data, _Loader)
        manifests: dict[tuple[str, str], Manifest] = {}
        for number, document in enumerate(_flatten(documents), 1):
            manifest = _parse_document(document, number)
            if manifests.setdefault(manifest.key, manifest) is not manifest:
                raise ConfigError(f"pod {'/'.join(manifest.key)} is defined twice")
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError, ConfigError) as error:
        why = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise ConfigError(f"{path}: {why}") from None
    return list(manifests.values())


def _flatten(documents: Iterable[Any]) -> Iterator[Any]:
    for document in documents:
        if isinstance(document, dict) and document.get("kind") in ("List", "PodList"):
            yield from _flatten([document.get("items")])
        elif isinstance(document, list):
            yield from _flatten(document)
        elif document is not None:
            yield document


def _parse_document(document: Any, number: int) -> Manifest:
    if not isinstance(document, dict):
        raise ConfigError(f"document {number} is not a Pod manifest")
    if (kind := document.get("kind", "Pod")) != "Pod":
        raise ConfigError(f"document {number}: kind is {kind!r}, but only a Pod can be run")
    try:
        return parse_manifest(document)
    except ConfigError as error:
        name = metadata.get("name") if isinstance(metadata := document.get("metadata"), dict) else 0
        raise ConfigError(f"pod {repr(name) if name else f'number {number}'}: {error}") from None


def parse_manifest(document: Mapping[str, Any]) -> Manifest:
    """Check and convert one Pod object. Raises `ConfigError`, which names the bad field."""
    try:
        manifest = msgspec.convert(_without_nulls(document), Manifest)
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
    return manifest


def _check(manifest: Manifest, container: ContainerSpec, other_names: set[str]) -> None:
    if container.name in other_names:
        raise ConfigError(f"name: {container.name!r} is used twice")
    if not container.command + container.args:
        raise ConfigError("command: required, since there is no image to supply one")
    if container.env_from:
        raise ConfigError("envFrom: there are no ConfigMaps or Secrets here; use env")
    environment(manifest, container, ip="")


def _without_nulls(value: Any) -> Any:
    """Kubernetes reads a null as a field left out."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def environment(manifest: Manifest, container: ContainerSpec, ip: str) -> dict[str, str]:
    """The container's own variables, with references resolved."""
    metadata = manifest.metadata
    fields = {
        "metadata.name": metadata.name,
        "metadata.namespace": metadata.namespace,
        "metadata.uid": metadata.uid,
        "spec.nodeName": manifest.spec.node_name,
        "status.podIP": ip,
        "status.hostIP": ip,
        **{f"metadata.labels['{key}']": value for key, value in metadata.labels.items()},
        **{f"metadata.annotations['{key}']": value for key, value in metadata.annotations.items()},
    }
    variables: dict[str, str] = {}
    for index, variable in enumerate(container.env):
        match variable.value_from:
            case {"fieldRef": {"fieldPath": str(path)}} if path in fields or path.endswith("']"):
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
