"""The fields of a Pod manifest that local processes do not act on."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

from streamsrv.common.errors import ConfigError
from .manifests import ContainerPort, ContainerSpec, EnvVar, Metadata, PodSpec
from .rights import CANNOT_CONFINE

# Ignoring these changes nothing that a local process could show.
HARMLESS_IN_POD = {
    # Every pod here shares the machine's namespaces, whatever these say
    *("hostNetwork", "hostPID", "hostIPC", "shareProcessNamespace"),
    # Read by the scheduler, not by a node
    *("nodeSelector", "affinity", "tolerations", "topologySpreadConstraints"),
    *("schedulerName", "priority", "priorityClassName", "preemptionPolicy"),
    # The API server sets them by default, or they mean nothing without an image
    *("serviceAccount", "automountServiceAccountToken"),
    *("dnsPolicy", "enableServiceLinks", "imagePullSecrets"),
}
HARMLESS_IN_CONTAINER = {
    *("imagePullPolicy", "terminationMessagePath", "terminationMessagePolicy", "resizePolicy"),
}
_HARMLESS_IN_METADATA = {
    *("generateName", "generation", "resourceVersion", "creationTimestamp", "selfLink"),
    *("ownerReferences", "managedFields"),
}
_APPARMOR_ANNOTATION = "container.apparmor.security.beta.kubernetes.io/"
# Out of its place or misspelt, such a field would be lost, and kubectl would refuse the manifest.
_LIMITING = [
    *("securityContext", "runAsUser", "runAsGroup", "runAsNonRoot", "capabilities"),
    *("allowPrivilegeEscalation", "readOnlyRootFilesystem", "seccompProfile"),
    *("runtimeClassName", "hostUsers"),
]


def ignored_fields(pod: Mapping[str, Any]) -> list[str]:
    """Those to warn of, in a manifest that has been parsed, and that has no nulls.

    Raises `ConfigError` for one without which the pod would have more rights.
    """
    for key, value in pod["metadata"].get("annotations", {}).items():
        if key.startswith(_APPARMOR_ANNOTATION) and value != "unconfined":
            raise ConfigError(f"metadata.annotations[{key}]: {CANNOT_CONFINE}")
    fields = list(_walk(pod))
    for field in fields:
        if difflib.get_close_matches(name := field.rpartition(".")[2], _LIMITING, cutoff=0.85):
            is_real = field in ("spec.runtimeClassName", "spec.hostUsers")
            why = CANNOT_CONFINE if is_real else f"{name} is misspelt, or does not belong here"
            raise ConfigError(f"{field}: {why}")
    return fields


def _walk(pod: Mapping[str, Any]) -> Iterator[str]:
    yield from pod.keys() - {"apiVersion", "kind", "metadata", "spec", "status"}
    yield from _unknown("metadata", pod["metadata"], Metadata, _HARMLESS_IN_METADATA)
    spec = pod["spec"]
    defaults = {"hostUsers": True, "os": {"name": "linux"}, "setHostnameAsFQDN": False}
    harmless = {name for name, value in defaults.items() if spec.get(name) == value}
    yield from _unknown("spec", spec, PodSpec, HARMLESS_IN_POD | harmless)
    for group in "initContainers", "containers":
        for index, container in enumerate(spec.get(group, [])):
            yield from _in_container(f"spec.{group}[{index}]", container, group)


def _in_container(where: str, container: Mapping[str, Any], group: str) -> Iterator[str]:
    resources = container.get("resources", {})
    only_requests = isinstance(resources, dict) and resources.keys() <= {"requests"}
    harmless = HARMLESS_IN_CONTAINER | ({"resources"} if only_requests else set())
    yield from _unknown(where, container, ContainerSpec, harmless)
    policy = container.get("restartPolicy")
    if policy and (group, policy) != ("initContainers", "Always"):
        yield f"{where}.restartPolicy"
    for index, variable in enumerate(container.get("env", [])):
        yield from _unknown(f"{where}.env[{index}]", variable, EnvVar, set())
    for index, port in enumerate(container.get("ports", [])):
        harmless = {"hostPort"} if port.get("hostPort") in (0, port["containerPort"]) else set()
        yield from _unknown(f"{where}.ports[{index}]", port, ContainerPort, harmless)


def _unknown(
    where: str, fields: Mapping[str, Any], known: Any, harmless: set[str]
) -> Iterator[str]:
    for name, value in fields.items():
        if value not in ({}, [], "") and name not in {*known.__struct_encode_fields__, *harmless}:
            yield f"{where}.{name}"
