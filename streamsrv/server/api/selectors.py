"""Label and field selectors."""

import re
from collections.abc import Callable, Collection, Mapping

from streamsrv.common.errors import Refused
from .exchange import Exchange

Test = Callable[[Mapping[str, str]], bool]

_KEY = r"([\w./-]+)"
_EXISTS = re.compile(rf"(!?)\s*{_KEY}")
_COMPARISON = re.compile(rf"{_KEY}\s*(==|=|!=)\s*([\w.-]*)")
_ORDER = re.compile(rf"{_KEY}\s*([<>])\s*(-?[0-9]{{1,18}})")
_SET = re.compile(rf"{_KEY}\s+(in|notin)\s*\(([\w.,\s-]*)\)")
_NAME = re.compile(r"(?:^|,)metadata\.name==?([\w.-]{1,253})(?:,|$)")
_MAX_LENGTH = 8192


class Selector:
    """The `labelSelector` and `fieldSelector` of one request, on objects with `known_fields`.

    They are parsed on creation, which raises `Refused` if they are wrong.
    """

    def __init__(self, exchange: Exchange, known_fields: Collection[str]) -> None:
        labels = exchange.parameter("labelSelector") or ""
        fields = exchange.parameter("fieldSelector") or ""
        if len(labels) + len(fields) > _MAX_LENGTH:
            raise Refused(400, f"selectors are limited to {_MAX_LENGTH} characters")
        terms = re.split(r",(?![^()]*\))", labels) if labels.strip() else []
        self._label_tests = [_label_test(term.strip()) for term in terms]
        self._field_tests = [_field_test(term, known_fields) for term in fields.split(",") if term]

    def matches(self, labels: Mapping[str, str], fields: Callable[[], Mapping[str, str]]) -> bool:
        """`fields` is called only if it is needed."""
        if not all(test(labels) for test in self._label_tests):
            return False
        values = fields() if self._field_tests else {}
        return all(test(values) for test in self._field_tests)


def selected_name(exchange: Exchange) -> str:
    """The one name that a list or watch is narrowed to, if any. RBAC's `resourceNames` sees it."""
    found = _NAME.search((exchange.parameter("fieldSelector") or "")[: _MAX_LENGTH + 1])
    return found[1] if found else ""


def _membership(key: str, values: set[str], wanted: bool) -> Test:
    return lambda fields: (fields.get(key) in values) == wanted


def _field_test(term: str, known_fields: Collection[str]) -> Test:
    if not (found := re.fullmatch(r"(.*?)(==|=|!=)(.*)", term)):
        raise Refused(400, f"invalid selector: '{term}'; can't understand '{term}'")
    if found[1] not in known_fields:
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
