"""Reading the strings of a Kubernetes object in protobuf, which client-go sends by default.

It needs no schema, so a worker that has no CRI runtime need not load the protobuf library.
"""

from .errors import ProtocolError

MAGIC = b"k8s\0"
MAX_FIELDS = 64  # in one message; it bounds the work, and no object that is read has a tenth
_VARINT, _BYTES = 0, 2  # the only wire types in Kubernetes' objects
_LONGEST_VARINT = 10


def unwrap(body: bytes) -> dict[int, bytes]:
    """The `fields` of the object in a request's body, which starts with `MAGIC`."""
    return fields(fields(body.removeprefix(MAGIC)).get(2, b""))


def strings(message: bytes, count: int) -> list[str]:
    """The fields numbered 1 to `count`. One that is absent is empty."""
    found = fields(message)
    return [found.get(number, b"").decode(errors="replace") for number in range(1, count + 1)]


def fields(message: bytes) -> dict[int, bytes]:
    """The strings and nested messages, by their numbers. Integers are skipped."""
    found: dict[int, bytes] = {}
    at = 0
    for _ in range(MAX_FIELDS):
        if at == len(message):
            return found
        tag, at = _varint(message, at)
        value, at = _varint(message, at)
        if tag & 7 == _BYTES and at + value <= len(message):
            found[tag >> 3], at = message[at : at + value], at + value
        elif tag & 7 != _VARINT:
            raise ProtocolError("a protobuf field is cut short, or of an unknown type")
    raise ProtocolError(f"a protobuf message has {MAX_FIELDS} fields or more")


def _varint(message: bytes, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[start : start + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise ProtocolError("a protobuf integer does not end")
