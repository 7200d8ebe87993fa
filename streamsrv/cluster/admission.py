"""Whether a local process can be all that a pod asks for.

Fields are listed as allowed, not as forbidden, so one that Kubernetes adds later is refused.
"""

from collections.abc import Iterator
from typing import Any

from ..errors import ConfigError
from ..runtime.local.manifests import Manifest, parse_manifest
from .api import Json

# Injected into nearly every pod, whether or not it talks to the API server.
_TOKEN_VOLUME = "kube-api-access-"

_POD_FIELDS = {
    # Honoured
    *("containers", "initContainers", "restartPolicy", "terminationGracePeriodSeconds"),
    *("activeDeadlineSeconds", "readinessGates"),
    # True of every pod here
    *("hostNetwork", "hostPID", "hostIPC", "shareProcessNamespace"),
    # The scheduler's business
    *("nodeName", "nodeSelector", "affinity", "tolerations", "topologySpreadConstraints"),
    *("schedulerName", "priority", "priorityClassName", "preemptionPolicy"),
    # Set by default, or without meaning where there is no image
    *("serviceAccount", "serviceAccountName", "automountServiceAccountToken"),
    *("dnsPolicy", "enableServiceLinks", "imagePullSecrets"),
    # Turned down one by one, in the pod's status
    "ephemeralContainers",
}
_CONTAINER_FIELDS = {
    *("name", "command", "args", "env", "workingDir", "stdin", "stdinOnce", "tty"),
    *("image", "imagePullPolicy", "terminationMessagePath", "terminationMessagePolicy"),
    "resizePolicy",
}
_PROBES = ("startupProbe", "readinessProbe", "livenessProbe")


def admit(pod: Json) -> Manifest:
    """Raises `ConfigError`, naming the fields that stand in the way."""
    if unmet := list(_unmet_needs(pod["spec"])):
        raise ConfigError(
            f"this node runs pods as plain local processes, and cannot provide {', '.join(unmet)}"
        )
    return parse_manifest(pod)


def _unmet_needs(spec: Json) -> Iterator[str]:
    for field, value in spec.items():
        if not (field in _POD_FIELDS or _is_met(field, value)):
            yield f"spec.{field}"
    for group in ("initContainers", "containers"):
        for index, container in enumerate(spec.get(group, [])):
            for field, value in container.items():
                is_sidecar = (group, field, value) == ("initContainers", "restartPolicy", "Always")
                is_met = field in _CONTAINER_FIELDS or is_sidecar or _is_met(field, value)
                # A sidecar's startup probe would have to hold back the containers after it.
                if not is_met or (group, field) == ("initContainers", "startupProbe"):
                    yield f"spec.{group}[{index}].{field}"


def _is_met(field: str, value: Any) -> bool:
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
            return "host" not in target  # a probe reaches the pod, and nothing else
    return bool(value == {})
