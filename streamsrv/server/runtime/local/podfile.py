"""`--pods`: finding the pods in a file of Kubernetes objects."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from streamsrv.common.documents import load_documents
from streamsrv.common.errors import ConfigError
from .ignored import ignored_fields
from .manifests import Manifest, parse_manifest, without_unset

logger = logging.getLogger(__name__)

# Where each kind of workload has the spec that holds its pod template
_WORKLOADS = {
    **dict.fromkeys(["Deployment", "StatefulSet", "DaemonSet", "ReplicaSet"], ("spec",)),
    **dict.fromkeys(["ReplicationController", "Job"], ("spec",)),
    "CronJob": ("spec", "jobTemplate", "spec"),
}
_API_GROUPS = ("", "apps", "batch", "extensions")  # any other defines kinds of its own
# Of a workload's spec: what matters only when its pods are found, or are replaced by newer ones
_HARMLESS = {
    *("template", "jobTemplate", "selector", "serviceName", "strategy", "updateStrategy"),
    *("minReadySeconds", "revisionHistoryLimit", "progressDeadlineSeconds", "podManagementPolicy"),
}
_ONE_POD = {"replicas": 1, "completions": 1, "parallelism": 1, "suspend": False}


def load_manifests(path: Path) -> list[Manifest]:
    """Logs a warning for whatever is left out. Raises `ConfigError`."""
    try:
        return _PodFile(path).load()
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


class _PodFile:
    """One reading of a file. Its errors do not name the file; its warnings do."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def load(self) -> list[Manifest]:
        manifests: dict[tuple[str, str], Manifest] = {}
        documents = _flatten(load_documents(self._path.read_bytes(), self._on_repeat))
        for number, document in enumerate(documents, 1):
            if manifest := self._parse(without_unset(document), number):
                if manifests.setdefault(manifest.key, manifest) is not manifest:
                    raise ConfigError(f"pod {'/'.join(manifest.key)} is defined twice")
        return list(manifests.values())

    def _on_repeat(self, key: str, where: str) -> None:
        if key in ("spec", "kind"):  # the second object would silently replace the first
            raise ConfigError(f"{where}: a second {key}; is a --- missing before this object?")
        self._warn(f"{where}: {key} is given twice, and the last counts")

    def _parse(self, document: Any, number: int) -> Manifest | None:
        if not isinstance(document, dict) or not isinstance(document.get("metadata", {}), dict):
            raise ConfigError(f"document {number} is not a Kubernetes object")
        kind, metadata = str(document.get("kind", "Pod")), document.get("metadata", {})
        if "name" not in metadata and isinstance(prefix := metadata.get("generateName"), str):
            metadata["name"] = f"{prefix}{number}"
        name = repr(metadata["name"]) if "name" in metadata else f"number {number}"
        title = f"{'pod' if kind == 'Pod' else kind} {name}"
        group = str(document.get("apiVersion", "")).rpartition("/")[0]
        if group not in _API_GROUPS or kind not in ("Pod", *_WORKLOADS):
            self._warn(f"skipped {title}: only pods and the built-in workloads can be run")
            return None
        try:
            if kind == "Pod":
                return self._parse_pod(document, title, "", [])
            return self._parse_workload(document, kind, title)
        except ConfigError as error:
            raise ConfigError(f"{title}: {error}") from None

    def _parse_workload(self, workload: dict[str, Any], kind: str, title: str) -> Manifest | None:
        part, where, ignored = workload, "", []
        for key in *_WORKLOADS[kind], "template":
            if where.endswith("spec."):
                for field, value in ("replicas", 0), ("suspend", True):
                    if part.get(field) == value:
                        self._warn(f"skipped {title}: {where}{field} asks for no pod")
                        return None
                unknown = (field for field in part if field not in _HARMLESS)
                ignored += [
                    where + field for field in unknown if part[field] != _ONE_POD.get(field)
                ]
            where += f"{key}."
            if not isinstance(part := part.get(key), dict):  # type: ignore[assignment]
                raise ConfigError(f"{where.rstrip('.')}: required")
        named = {
            k: v for k, v in workload.get("metadata", {}).items() if k in ("name", "namespace")
        }
        if isinstance(own := part.get("metadata", {}), dict):
            part = part | {"metadata": own | named}
        return self._parse_pod(part, title, where, ignored)

    def _parse_pod(self, pod: dict[str, Any], title: str, where: str, more: list[str]) -> Manifest:
        try:
            manifest = parse_manifest(pod)
            ignored = more + [where + field for field in ignored_fields(pod)]
        except ConfigError as error:
            is_template = str(error).startswith(("spec", "metadata.labels", "metadata.annotations"))
            raise ConfigError(f"{where}{error}" if is_template else str(error)) from None
        if ignored:
            self._warn(f"{title}: ignored, as unknown or not supported: {', '.join(ignored)}")
        return manifest

    def _warn(self, text: str) -> None:
        logger.warning("%s: %s", self._path, text)


def _flatten(documents: Iterable[Any]) -> Iterator[Any]:
    for document in documents:
        if isinstance(document, list):
            yield from _flatten(document)
        elif isinstance(document, dict) and str(document.get("kind")).endswith("List"):
            # An API server leaves the kind out of the items of a typed list.
            kind = {"kind": document["kind"].removesuffix("List") or "Pod"}
            items = _flatten([document.get("items")])
            yield from (kind | item if isinstance(item, dict) else item for item in items)
        elif document is not None:
            yield document
