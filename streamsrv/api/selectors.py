"""Label and field selectors."""

import re
from collections.abc import Callable, Mapping

from ..errors import Refused
from ..pods import Pod

Test = Callable[[Mapping[str, str]], bool]

_KEY = r"([\w./-]+)"
_EXISTS = re.compile(rf"(!?)\s*{_KEY}")
_COMPARISON = re.compile(rf"{_KEY}\s*(==|=|!=)\s*([\w.-]*)")
_ORDER = re.compile(rf"{_KEY}\s*([<>])\s*(-?[0-9]{{1,18}})")
_SET = re.compile(rf"{_KEY}\s+(in|notin)\s*\(([\w.,\s-]*)\)")
_MAX_LENGTH = 8192


def selector(labels: str, fields: str, node: str) -> Callable[[Pod], bool]:
    if len(labels) + len(fields) > _MAX_LENGTH:
        raise Refused(400, f"selectors are limited to {_MAX_LENGTH} characters")
    terms = re.split(r",(?![^()]*\))", labels) if labels.strip() else []
    label_tests = [_label_test(term.strip()) for term in terms]
    field_tests = [_field_test(term) for term in fields.split(",") if term]
    return lambda pod: (
        all(test(pod.labels) for test in label_tests)
        and all(test(_fields(pod, node)) for test in field_tests)
    )


def _fields(pod: Pod, node: str) -> dict[str, str]:
    return {
        "metadata.name": pod.name,
        "metadata.namespace": pod.namespace,
        "spec.nodeName": node,
        "spec.restartPolicy": pod.restart_policy,
        "spec.schedulerName": "",
        "spec.serviceAccountName": "",
        "spec.hostNetwork": "false",
        "status.phase": pod.phase,
        "status.podIP": pod.ip,
        "status.nominatedNodeName": "",
    }


def _membership(key: str, values: set[str], wanted: bool) -> Test:
    return lambda fields: (fields.get(key) in values) == wanted


def _field_test(term: str) -> Test:
    if not (found := re.fullmatch(r"(.*?)(==|=|!=)(.*)", term)):
        raise Refused(400, f"invalid selector: '{term}'; can't understand '{term}'")
    if found[1] not in _fields(Pod("", ()), ""):
        raise Refused(400, f"field label not supported: {found[1]}")
    return _membership(found[1], {found[3]}, found[2] != "!=")


def _label_test(term: str) -> Test:
    if found := _COMPARISON.fullmatch(term):
        return _membership(found[1], {found[3]}, found[2] != "!=")
    if found := _SET.fullmatch(term):
        return _membership(found[1], {v.strip() for v in found[3].split(",")}, found[2] == "in")
    if found := _EXISTS.fullmatch(term):
        negated, key = found.groups()
        return lambda labels: (key in labels) != bool(negated)
    if found := _ORDER.fullmatch(term):
        key, sign, bound = found[1], 1 if found[2] == ">" else -1, int(found[3])
        return lambda labels: (
            labels.get(key, "").isdecimal() and sign * (int(labels[key]) - bound) > 0
        )
    raise Refused(400, f"unable to parse requirement: {term!r}")
