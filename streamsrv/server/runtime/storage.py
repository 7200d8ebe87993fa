"""A pod's limit on ephemeral storage, which is the one that the kubelet evicts it by."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import msgspec

from streamsrv.common.errors import ConfigError

_RESOURCE = "ephemeral-storage"
_QUANTITY = re.compile(r"\+?(\d+\.?\d*|\.\d+)(?:([eE][-+]?\d{1,3})|([KMGTPE]i|[numkMGTPE]))?")
_UNITS = {
    "n": Fraction(1, 10**9),
    "u": Fraction(1, 10**6),
    "m": Fraction(1, 10**3),
    **{unit: Fraction(1000**power) for power, unit in enumerate("kMGTPE", 1)},
    **{f"{unit}i": Fraction(1024**power) for power, unit in enumerate("KMGTPE", 1)},
}
_LARGEST = 2**63 - 1


class _ResourcesJson(msgspec.Struct):
    """A container's `resources`."""

    limits: dict[str, Any] = {}


class _LimitedContainer(msgspec.Struct, rename="camel"):
    """The fields of a container that count towards its pod's limit."""

    resources: _ResourcesJson = msgspec.field(default_factory=_ResourcesJson)
    restart_policy: str = ""


class _LimitedSpec(msgspec.Struct, rename="camel"):
    """The fields of a pod's spec that count towards its limit."""

    containers: list[_LimitedContainer]
    init_containers: list[_LimitedContainer] = []
    overhead: dict[str, Any] = {}


def ephemeral_storage_limit(spec: Mapping[str, Any]) -> int | None:
    """In bytes, from a pod's spec. None if no container has a limit. Raises `ConfigError`.

    It is the largest sum over containers that run together. One without a limit adds nothing.
    """
    try:
        pod = msgspec.convert(spec, _LimitedSpec)
    except msgspec.ValidationError as error:
        why, _, field = str(error).partition(" - at `$")
        raise ConfigError(f"spec{field.rstrip('`')}: {why}") from None
    if not any(_RESOURCE in c.resources.limits for c in pod.init_containers + pod.containers):
        return None
    sidecars, sums = 0, []
    for container in pod.init_containers:
        sums.append(sidecars + _bytes_in(container.resources.limits))
        if container.restart_policy == "Always":
            sidecars = sums[-1]
    sums.append(sidecars + sum(_bytes_in(c.resources.limits) for c in pod.containers))
    if not (limit := max(sums)):
        return 0
    return min(limit + _bytes_in(pod.overhead), _LARGEST)


def _bytes_in(resources: Mapping[str, Any]) -> int:
    text = str(resources.get(_RESOURCE, 0))
    if not (match := _QUANTITY.fullmatch(text)):
        raise ConfigError(f"{_RESOURCE}: {text!r} is not a quantity such as 500Mi")
    number, exponent, unit = match.groups("")
    return math.ceil(Fraction(number + exponent) * _UNITS.get(unit, 1))
