"""HPACK decoding (RFC 7541) in small steps, with the limits of `heads.py`.

The hpack library decodes a block in one call, which takes a fifth of a second for a long command.
Its tables and its integers are used here.
"""

from collections.abc import Generator

from hpack.exceptions import HPACKDecodingError
from hpack.hpack import decode_integer
from hpack.huffman_table import HUFFMAN_COMPLETE, HUFFMAN_EMIT_SYMBOL, HUFFMAN_FAIL, HUFFMAN_TABLE
from hpack.table import HeaderTable

from streamsrv.common import limits
from streamsrv.protocols.errors import LimitExceeded
from streamsrv.wire.transport.http2 import Header

from . import costs, heads

_HUFFMAN_STEP = 1 * limits.KiB
_NIBBLES = bytes.maketrans(b"0123456789abcdef", bytes(range(16)))


class FieldDecoder:
    """The HPACK state of one connection's requests. After an error, end the connection."""

    def __init__(self) -> None:
        self._table = HeaderTable()
        self._rest = memoryview(b"")

    def decode(self, block: bytes, fields: list[Header]) -> Generator[float]:
        """Append the block's fields to `fields`, yielding the cost of each step before doing it.

        Raises `LimitExceeded` or `HPACKError`.
        """
        self._rest = memoryview(block)
        entries = total = target = 0
        while self._rest:
            if (entries := entries + 1) > heads.MAX_FIELDS:
                raise LimitExceeded(heads.TOO_MANY_FIELDS)
            yield costs.FIELD
            if self._rest[0] & 0xE0 == 0x20:  # section 6.3: a new size for the table
                if (size := self._integer(5)) > HeaderTable.DEFAULT_SIZE or fields:
                    raise HPACKDecodingError("invalid table size update")
                self._table.maxsize = size
                continue
            name, value = yield from self._field()
            total += len(name) + len(value)
            if name == b":path" and not target:
                target = len(value)
            if total > limits.REQUEST_HEAD:
                raise LimitExceeded(heads.TOO_LARGE)
            if total - target > heads.MAX_FIELD_BYTES:
                raise LimitExceeded(heads.FIELDS_TOO_LARGE)
            fields.append((name, value))
        self._rest = memoryview(b"")

    def _field(self) -> Generator[float, None, Header]:
        if self._rest[0] & 0x80:  # section 6.1: all of it is in the table
            return self._table.get_by_index(self._integer(7))
        remember = self._rest[0] & 0x40  # section 6.2
        index = self._integer(6 if remember else 4)
        name = self._table.get_by_index(index)[0] if index else (yield from self._string())
        value = yield from self._string()
        if remember:
            self._table.add(name, value)
        return name, value

    def _integer(self, bits: int) -> int:
        number, size = decode_integer(self._rest[:8], bits)
        self._rest = self._rest[size:]
        return number

    def _string(self) -> Generator[float, None, bytes]:
        is_huffman = self._rest and self._rest[0] & 0x80
        if (size := self._integer(7)) > len(self._rest):
            raise HPACKDecodingError("truncated header block")
        data, self._rest = self._rest[:size], self._rest[size:]
        return (yield from _decode_huffman(data)) if is_huffman else bytes(data)


def _decode_huffman(data: memoryview) -> Generator[float, None, bytes]:
    text, state, flags = bytearray(), 0, HUFFMAN_COMPLETE
    for start in range(0, len(data), _HUFFMAN_STEP):
        piece = data[start : start + _HUFFMAN_STEP]
        yield costs.HUFFMAN_BYTE * len(piece)
        for nibble in piece.hex().encode().translate(_NIBBLES):
            state, flags, byte = HUFFMAN_TABLE[16 * state + nibble]
            if flags & HUFFMAN_EMIT_SYMBOL:
                text.append(byte)
            elif flags & HUFFMAN_FAIL:
                raise HPACKDecodingError("invalid Huffman code")
    if not flags & HUFFMAN_COMPLETE:
        raise HPACKDecodingError("incomplete Huffman code")
    return bytes(text)
