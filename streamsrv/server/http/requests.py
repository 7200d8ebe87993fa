"""Reading one HTTP/1.1 request from a client that is not trusted.

h11 parses a head in one call, and its patterns take quadratic time to reject some lines: 16 KB of
spaces and a NUL cost over a second. So it gets only heads that are known to be quick, and chunked
bodies in small pieces.
"""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import h11
import trio

from streamsrv.common import limits
from streamsrv.common.errors import Refused
from streamsrv.wire.transport.budget import Account
from . import costs, heads
from .asgi import body_too_large
from .connection import PacedConnection

_END_OF_HEAD = re.compile(rb"\n\r?\n")
_NEVER_IN_A_FIELD = re.compile(rb"[\0\v\f]|\r(?!\n)")
_CHUNKED_READ = 256  # also the limit of a chunk's first line, and of the trailers


class ParsedRequest(NamedTuple):
    """A whole request, and the h11 connection that is ready to send its response."""

    parser: h11.Connection
    head: h11.Request
    body: bytes


async def read_request(
    connection: PacedConnection,
    receiving: Callable[[h11.Request], AbstractContextManager[int]] = (
        lambda head: nullcontext(limits.REQUEST_BODY)
    ),
) -> ParsedRequest | None:
    """None if the client disconnects or sends nothing. Raises `Refused`.

    The body is read within `receiving(head)`, which gives its limit.
    """
    with trio.move_on_after(limits.REQUEST_TIMEOUT) as waiting:
        data = await connection.receive()
    if waiting.cancelled_caught or not data:
        return None
    with trio.move_on_after(limits.REQUEST_TIMEOUT), Account(connection.link.budget) as account:
        try:
            parser = h11.Connection(h11.SERVER)
            raw = await _read_head(connection, data, account)
            head = await _parse_head(connection, parser, raw)
            if parser.they_are_waiting_for_100_continue:
                await connection.link.send_all(b"HTTP/1.1 100 Continue\r\n\r\n")
            is_chunked = any(name == b"transfer-encoding" for name, _ in head.headers)
            with receiving(head) as limit:
                body = await _read_body(connection, parser, is_chunked, limit)
            return ParsedRequest(parser, head, body)
        except EOFError:
            return None
        except h11.RemoteProtocolError as error:  # its message quotes the line, maybe with a token
            raise _malformed(error.error_status_hint) from None
    raise Refused(408, f"the request did not arrive within {limits.REQUEST_TIMEOUT} s")


async def _read_head(connection: PacedConnection, start: bytes, account: Account) -> bytes:
    if start[0] <= ord(" "):  # not HTTP, so no blank line may ever come
        raise _malformed()
    head, searched = bytearray(start), 0
    while not (end := _END_OF_HEAD.search(head, searched, limits.REQUEST_HEAD)):
        if len(head) >= limits.REQUEST_HEAD:
            raise Refused(431, heads.TOO_LARGE)
        searched = max(0, len(head) - 2)
        if not (data := await connection.receive()):
            raise EOFError
        head += data
        if not heads.charge(account, len(head)):
            raise Refused(503, heads.NO_ROOM)
    connection.link.unread(bytes(head[end.end() :]))
    return bytes(head[: end.end()])


async def _parse_head(
    connection: PacedConnection, parser: h11.Connection, raw: bytes
) -> h11.Request:
    line, _, fields = raw.partition(b"\n")
    if len(fields) > heads.MAX_FIELD_BYTES:
        raise Refused(431, heads.FIELDS_TOO_LARGE)
    if (count := fields.count(b"\n") - 1) > heads.MAX_FIELDS:
        raise Refused(431, heads.TOO_MANY_FIELDS)
    await connection.pace(costs.of_request(line, count, len(fields)))
    if _NEVER_IN_A_FIELD.search(fields):
        raise _malformed()
    parser.receive_data(raw)
    head = parser.next_event()
    assert isinstance(head, h11.Request)
    if heads.has_long_path(head.target):
        raise Refused(414, heads.PATH_TOO_LONG)
    upgrades = [value.lower() for name, value in head.headers if name == b"upgrade"]
    if head.method == b"PRI" or b"h2c" in upgrades:
        raise Refused(400, "HTTP/2 is offered through TLS ALPN only")
    return head


async def _read_body(
    connection: PacedConnection, parser: h11.Connection, is_chunked: bool, limit: int
) -> bytes:
    body, received = bytearray(), 0
    while not isinstance(event := parser.next_event(), h11.EndOfMessage):
        unparsed = len(parser.trailing_data[0])
        if received - unparsed > limit:
            raise body_too_large(limit)
        if isinstance(event, h11.Data):
            body += event.data
            continue
        if unparsed > _CHUNKED_READ:
            raise _malformed()
        if not (data := await connection.receive(_CHUNKED_READ if is_chunked else 64 * limits.KiB)):
            raise EOFError
        if is_chunked:
            await connection.pace(costs.CHUNKED_READ)
        received += len(data)
        parser.receive_data(data)
    connection.link.unread(parser.trailing_data[0])
    return bytes(body)


def _malformed(status: int = 400) -> Refused:
    return Refused(status, "malformed HTTP request")
