"""Terminal sizes, as a sequence of JSON objects."""

from streamsrv.protocols.remotecommand import MAX_RESIZE_MESSAGE, ResizeDecoder, encode_resize
from .splitting import decode_both_ways, feed

SEEDS = [
    b'{"Width":80,"Height":24}\n{"width": 65535, "HEIGHT": 0}',
    b' {"Width":1.5e3,"Height":null,"more":[{"a":"\\u00e9}"},true,-1,NaN]}',
    b'{"Width":1,"a":"' + b"x" * 1006 + b'"}{}',
    b'{"a":' + b"[" * 1100,
]


def check(data: bytes) -> None:
    sizes, _ = decode_both_ways(ResizeDecoder, data, MAX_RESIZE_MESSAGE)
    assert all(type(side) is int and 0 <= side <= 0xFFFF for size in sizes for side in size)
    assert feed(ResizeDecoder(), map(encode_resize, sizes), 0) == (sizes, False)
