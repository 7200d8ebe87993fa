"""Kubernetes objects in protobuf, compared with what the protobuf library reads."""

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from streamsrv.protocols import kubeproto
from streamsrv.protocols.errors import ProtocolError

SEEDS = [
    b"\x0a\x07default\x12\x06create\x2a\x04pods\x32\x04exec",
    b"\x08\x96\x01\x12\x05\x0a\x03\x0a\x01a\x12\x80\x01" + b"x" * 128,
    b"\x08\x00" * 63,
]


def check(data: bytes) -> None:
    try:
        found = kubeproto.fields(data)
        theirs = UnknownFieldSet(Empty.FromString(data))
    except (ProtocolError, DecodeError):  # we refuse some wire types, and it some field numbers
        return
    assert found == {each.field_number: each.data for each in theirs if each.wire_type == 2}
