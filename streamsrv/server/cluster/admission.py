"""Pod admission in node mode: refusing a pod that needs more than local processes can provide.

The fields below are an allowlist, so a field that Kubernetes adds later is refused.
"""

import re
from collections.abc import Iterator
from typing import Any

from streamsrv.common.errors import ConfigError
from streamsrv.server.runtime.local.ignored import HARMLESS_IN_CONTAINER, HARMLESS_IN_POD
from streamsrv.server.runtime.local.manifests import Manifest, parse_manifest
from streamsrv.wire.remote.kubeapi import Json
from .ownership import POD_VARIABLE
from .probes import LOOPBACK_HOSTS

# The service account's token volume is ignored, not refused: admission injects it into nearly
# every pod, whether or not the pod talks to the API server.
_TOKEN_VOLUME = "kube-api-access-"

_POD_FIELDS = {
    *("containers", "initContainers", "restartPolicy", "terminationGracePeriodSeconds"),
    *("activeDeadlineSeconds", "readinessGates", "hostname", "subdomain", "securityContext"),
    *("nodeName", "serviceAccountName", *HARMLESS_IN_POD),
    "ephemeralContainers",  # each is reported as terminated, and the pod keeps running
}
_CONTAINER_FIELDS = {
    *("name", "image", "command", "args", "env", "workingDir", "stdin", "stdinOnce", "tty"),
    *("securityContext", *HARMLESS_IN_CONTAINER),
}
_GROUPS = ("initContainers", "containers")
_PROBES = ("startupProbe", "readinessProbe", "livenessProbe")


def admit(pod: Json) -> Manifest:
    """The manifest to run. Raises `ConfigError`, which names every unsupported field."""
    if fields := list(_unsupported_fields(pod)):
        raise ConfigError(
            f"this node runs pods as plain local processes, and cannot provide {', '.join(fields)}"
        )
    return parse_manifest(_with_pod_variable(pod))


def unenforced_limits(pod: Json) -> str | None:
    """A warning for an admitted pod that got limits from a LimitRange."""
    if names := ", ".join(sorted(set().union(*_default_limits(pod).values()))):
        return f"this node does not enforce the limits that a LimitRange set: {names}"
    return None


def _default_limits(pod: Json) -> dict[str, set[str]]:
    """By container, the limits that the pod did not ask for. They must not stop it."""
    note = pod["metadata"].get("annotations", {}).get("kubernetes.io/limit-ranger", "")
    # Such as "LimitRanger plugin set: cpu request for container a; cpu, memory limit for ..."
    parts = (part.partition(" limit for ") for part in re.split("[:;] ", note))
    return {whose.rpartition(" ")[2]: set(names.split(", ")) for names, _, whose in parts if whose}


def _with_pod_variable(pod: Json) -> Json:
    # Last, so that it wins, and the indexes in an error message stay the user's.
    variable = {"name": POD_VARIABLE, "value": pod["metadata"].get("uid", "")}
    groups = {
        group: [c | {"env": [*c.get("env", []), variable]} for c in pod["spec"].get(group, [])]
        for group in _GROUPS
    }
    return pod | {"spec": pod["spec"] | groups}


def _unsupported_fields(pod: Json) -> Iterator[str]:
    spec, default_limits = pod["spec"], _default_limits(pod)
    for field, value in spec.items():
        if not (field in _POD_FIELDS or _is_supported(field, value)):
            yield f"spec.{field}"
    for group in _GROUPS:
        for index, container in enumerate(spec.get(group, [])):
            defaults = default_limits.get(container["name"], set())
            for field, value in container.items():
                if field == "resources" and value.get("limits", {}).keys() <= defaults:
                    value = {key: part for key, part in value.items() if key != "limits"}
                is_sidecar = (group, field, value) == ("initContainers", "restartPolicy", "Always")
                known = field in _CONTAINER_FIELDS or is_sidecar or _is_supported(field, value)
                # A sidecar's startup probe must delay later containers, which is not implemented.
                if not known or (group, field) == ("initContainers", "startupProbe"):
                    yield f"spec.{group}[{index}].{field}"


def _is_supported(field: str, value: Any) -> bool:
    """Whether a field that is not on an allowlist has a value that can be supported anyway."""
    match field, value:
        case "volumes" | "volumeMounts", [*volumes]:
            return all(volume["name"].startswith(_TOKEN_VOLUME) for volume in volumes)
        case "ports", [*ports]:
            return all(port.get("hostPort") in (None, port["containerPort"]) for port in ports)
        case "resources", {**resources}:
            return resources.keys() <= {"requests"}
        case ("os", {"name": "linux"}) | ("hostUsers", True):
            return True
        case _, {"exec": _} if field in _PROBES:
            return True
        case _, {"tcpSocket": target} | {"httpGet": target} if field in _PROBES:
            return target.get("host", "localhost") in LOOPBACK_HOSTS  # only the pod is probed
    return bool(value == {})
