"""Pod admission in node mode: refusing a pod that needs more than local processes can provide.

The fields below are an allowlist, so a field that Kubernetes adds later is refused.
"""

from collections.abc import Iterator
from typing import Any

from ..errors import ConfigError
from ..runtime.local.manifests import Manifest, parse_manifest
from .api import Json

# The service account's token volume is ignored, not refused: admission injects it into nearly
# every pod, whether or not the pod talks to the API server.
_TOKEN_VOLUME = "kube-api-access-"

_POD_FIELDS = {
    # Honoured
    *("containers", "initContainers", "restartPolicy", "terminationGracePeriodSeconds"),
    *("activeDeadlineSeconds", "readinessGates"),
    # Every pod here shares the machine's namespaces, whatever these say
    *("hostNetwork", "hostPID", "hostIPC", "shareProcessNamespace"),
    # Read by the scheduler, not by a node
    *("nodeName", "nodeSelector", "affinity", "tolerations", "topologySpreadConstraints"),
    *("schedulerName", "priority", "priorityClassName", "preemptionPolicy"),
    # Ignored: the API server sets them by default, or they mean nothing without an image
    *("serviceAccount", "serviceAccountName", "automountServiceAccountToken"),
    *("dnsPolicy", "enableServiceLinks", "imagePullSecrets"),
    # Each is reported as terminated in the pod's status, and the pod keeps running
    "ephemeralContainers",
}
_CONTAINER_FIELDS = {
    *("name", "command", "args", "env", "workingDir", "stdin", "stdinOnce", "tty"),
    *("image", "imagePullPolicy", "terminationMessagePath", "terminationMessagePolicy"),
    "resizePolicy",
}
_PROBES = ("startupProbe", "readinessProbe", "livenessProbe")


def admit(pod: Json) -> Manifest:
    """The manifest to run. Raises `ConfigError`, which names every unsupported field."""
    if fields := list(_unsupported_fields(pod["spec"])):
        raise ConfigError(
            f"this node runs pods as plain local processes, and cannot provide {', '.join(fields)}"
        )
    return parse_manifest(pod)


def _unsupported_fields(spec: Json) -> Iterator[str]:
    for field, value in spec.items():
        if not (field in _POD_FIELDS or _is_supported(field, value)):
            yield f"spec.{field}"
    for group in ("initContainers", "containers"):
        for index, container in enumerate(spec.get(group, [])):
            for field, value in container.items():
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
            return "host" not in target  # probes may connect only to the pod
    return bool(value == {})
