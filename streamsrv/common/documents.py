"""Reading YAML and JSON by kubectl's rules, for manifests and kubeconfigs alike.

kubectl turns YAML into JSON with go-yaml v2, which agrees with neither YAML 1.1 nor 1.2 on what a
plain scalar means. So libyaml only parses here, and `_Builder` gives its events their meaning.
"""

import base64
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import yaml

from .errors import ConfigError

MAX_DEPTH = 100
MAX_EXPANSION = 4 * 2**20  # what a file's aliases may add to it; an API server takes 3 MiB
_VALUE_SIZE = 8  # what each value counts for, besides its text

_WORDS = {
    spelling: value
    for value, words in ((True, "y yes true on"), (False, "n no false off"), (None, "null ~"))
    for word in words.split()
    for spelling in (word, word.capitalize(), word.upper())
} | {"": None}
_INTEGER = re.compile(r"[-+]?(0x[0-9a-f]+|0o[0-7]+|0b[01]+|(0[0-7]*)|[1-9][0-9]{0,19})", re.I)
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_STANDARD_TAG = "tag:yaml.org,2002:"
_TAG_TYPES: dict[str, list[type]] = {
    "null": [type(None)],
    "bool": [bool],
    "int": [int],
    "float": [int, float],
}
_TOO_DEEP = f"values are nested more than {MAX_DEPTH} deep"

OnRepeat = Callable[[str, str], None]


def load_documents(data: bytes, on_repeat: OnRepeat = lambda key, where: None) -> list[Any]:
    """The documents in a file, as JSON values, without the empty ones. Raises `ConfigError`.

    Of a key that a mapping has twice, the last value counts, and `on_repeat` gets the key and its
    place. An alias is the same object as its anchor, so copy a value before you change it.
    """
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line}: this is not UTF-8; save the file as UTF-8") from None
    json_error = None
    if re.match(
        r'\s*(\[\s*)?{\s*"', text
    ):  # like kubectl, try JSON first, whatever the file's name
        try:
            return list(_json_values(text, on_repeat))
        except json.JSONDecodeError as error:
            json_error = f"line {error.lineno}, column {error.colno}: {error.msg}"
        except RecursionError:
            raise ConfigError(_TOO_DEEP) from None
    # Files that were joined with `---` may each begin with a byte order mark.
    text = re.sub("(?m)^\ufeff", "", text)
    try:
        events = yaml.parse(text, yaml.CSafeLoader)
        return [value for value in _Builder(events, on_repeat).documents() if value is not None]
    except yaml.MarkedYAMLError as error:
        why = ", ".join(filter(None, (error.problem, error.context)))
        raise ConfigError(json_error or f"{_place(error.problem_mark)}: {why}") from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise ConfigError(f"line {line}: {error.reason}") from None


def _json_values(text: str, on_repeat: OnRepeat) -> Iterator[Any]:
    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = {}
        for key, value in pairs:
            if key in result:
                on_repeat(key, "an object")
            result[key] = value
        return result

    def number(digits: str) -> int | float | str:
        return digits if (value := _number(digits)) is None else value

    decoder = json.JSONDecoder(object_pairs_hook=mapping, parse_float=number, parse_int=number)
    position = 0
    while start := re.compile(r"[^\s\ufeff]").search(text, position):
        value, position = decoder.raw_decode(text, start.start())
        yield _checked(value, 0)


def _checked(value: Any, depth: int) -> Any:
    """A JSON value within the depth limit. As in Go, half of a surrogate pair becomes U+FFFD."""
    if depth > MAX_DEPTH:
        raise ConfigError(_TOO_DEEP)
    if isinstance(value, dict):
        return {_checked(key, depth): _checked(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_checked(item, depth + 1) for item in value]
    return re.sub("[\ud800-\udfff]", "\ufffd", value) if isinstance(value, str) else value


class _Builder:
    """Builds JSON values from the events of one YAML file, within the limits on size and depth."""

    def __init__(self, events: Iterator[yaml.Event], on_repeat: OnRepeat) -> None:
        self._events = events
        self._on_repeat = on_repeat
        self._anchors: dict[str | None, tuple[Any, int, int]] = {}  # a value, its size and height
        self._size = 0  # the size of all values so far, with aliases expanded
        self._expansion = 0  # the aliases' part of that
        self._deepest = 0  # the greatest depth within the value that is being built

    def documents(self) -> Iterator[Any]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                self._anchors.clear()
                yield self._value(event, 0)

    def _value(self, event: yaml.NodeEvent, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        if depth > MAX_DEPTH:
            raise _error(event, _TOO_DEEP)
        self._anchors.pop(event.anchor, None)  # an anchor may be used again, but not within itself
        size, deepest, self._deepest = self._size, self._deepest, depth
        self._size += _VALUE_SIZE
        if isinstance(event, yaml.ScalarEvent):
            self._size += len(event.value)
            value = _scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._children()]
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - size, self._deepest - depth
        self._deepest = max(deepest, self._deepest)
        return value

    def _children(self) -> Iterator[yaml.NodeEvent]:
        while isinstance(event := next(self._events), yaml.NodeEvent):
            yield event

    def _alias(self, event: yaml.AliasEvent, depth: int) -> Any:
        if event.anchor not in self._anchors:
            raise _error(event, f"*{event.anchor} does not follow the end of an &{event.anchor}")
        value, size, height = self._anchors[event.anchor]
        self._size += size
        self._expansion += size
        self._deepest = max(self._deepest, depth + height)
        if self._expansion > MAX_EXPANSION:
            raise _error(event, f"aliases expand to more than {MAX_EXPANSION >> 20} MiB")
        if self._deepest > MAX_DEPTH:
            raise _error(event, _TOO_DEEP)
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        written = set()
        for event in (children := self._children()):
            key, value = self._value(event, depth), self._value(next(children), depth)
            if (
                key == "<<"
                and isinstance(event, yaml.ScalarEvent)
                and (event.tag or not event.style)
            ):
                # Unlike in the standard, a merge also replaces the keys that come before it.
                for source in reversed(value) if isinstance(value, list) else [value]:
                    if not isinstance(source, dict):
                        raise _error(event, "<< needs a mapping, or a list of mappings")
                    mapping |= source
                continue
            if key is None or isinstance(key, dict | list):
                raise _error(event, "a key must be text; is this a template with {{ }} unfilled?")
            key = key if isinstance(key, str) else json.dumps(key)
            if key in written:
                self._on_repeat(key, _place(event.start_mark))
            written.add(key)
            mapping[key] = value
        return mapping


def _scalar(event: yaml.ScalarEvent) -> Any:
    text, tag = event.value, (event.tag or "").removeprefix(_STANDARD_TAG)
    if tag == "binary":
        try:
            return base64.b64decode(text).decode(errors="replace")
        except ValueError:
            raise _error(event, "!!binary needs base64") from None
    if tag not in _TAG_TYPES and (tag or event.style):
        return text
    if _NOT_FINITE.fullmatch(text):
        raise _error(event, f"{text} is not a number that JSON has; put it in quotes")
    value = _WORDS.get(text, text if (number := _number(text)) is None else number)
    if tag and type(value) not in _TAG_TYPES[tag]:
        raise _error(event, f"this is not a !!{tag}")
    return value


def _number(text: str) -> int | float | None:
    """The number that Go reads in `text`, as it comes out of JSON: `1.0` and `1e3` are integers."""
    if text.startswith("."):  # only here must an underscore be between digits
        digits = re.sub(r"(?<=[0-9])_(?=[0-9])", "", text)
    else:
        digits = text if text.startswith("_") else text.replace("_", "")
    if found := _INTEGER.fullmatch(digits):
        with suppress(ValueError):  # too long
            integer = int(digits, 8 if found[2] else 0)
            limit = 2**63 if digits[0] == "+" else 2**64
            if -(2**63) <= integer < limit:
                return integer
    if _FLOAT.fullmatch(digits) and math.isfinite(number := float(digits)):
        return int(number) if number.is_integer() and abs(number) < 2**63 else number
    return None


def _place(mark: Any) -> str:
    return f"line {mark.line + 1}, column {mark.column + 1}"


def _error(event: yaml.Event, why: str) -> ConfigError:
    return ConfigError(f"{_place(event.start_mark)}: {why}")
