"""gRPC calls to a CRI runtime's Unix socket.

Each call opens its own connection. So there is no reconnection logic, and closing the connection
cancels the call.
"""

import socket
from collections.abc import Iterable
from typing import TypeVar

import trio
from google.protobuf.message import DecodeError, Message

from streamsrv.common.errors import StreamError, Unavailable
from streamsrv.protocols import grpc
from streamsrv.protocols.errors import ProtocolError
from streamsrv.wire.transport import sockets
from streamsrv.wire.transport.http2 import Http2Connection

SERVICE = "/runtime.v1.RuntimeService/"
TIMEOUT = 5

M = TypeVar("M", bound=Message)


class RpcError(StreamError):
    """A call failed with the gRPC status `code`."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


async def connect(path: str) -> sockets.SocketLink:
    try:
        return await sockets.connect(socket.socket(socket.AF_UNIX), path)
    except OSError as error:
        why = error.strerror or error
        raise Unavailable(f"cannot reach the runtime at {path}: {why}") from None


async def send_call(
    path: str, headers: Iterable[grpc.Header], body: bytes | bytearray
) -> tuple[bytes | None, int, str]:
    """Send a whole request. Returns the answer's message, if any, and its status code and text.

    Raises `Unavailable` if the runtime cannot be reached, or disconnects.
    """
    decoder, message = grpc.MessageDecoder(), None
    async with Http2Connection(await connect(path), client=True).running() as connection:
        try:
            stream = connection.request(headers)
            await stream.send_all(body)
            await stream.send_eof()
            while data := await stream.receive_some():
                for received in decoder.receive(data):
                    message = received
        except trio.BrokenResourceError:
            raise Unavailable(f"the runtime at {path} dropped the call") from None
    code, why = grpc.parse_status(stream.trailers or stream.headers or [])
    return message, code, why


async def call(
    path: str,
    method: str,
    request: Message,
    answer: type[M],
    service: str = SERVICE,
    timeout: float | None = None,
) -> M:
    """Make a unary call, and parse the response as `answer`."""
    timeout = timeout or TIMEOUT
    headers = grpc.request_headers(service + method, timeout)
    body = grpc.encode_message(request.SerializeToString())
    try:
        with trio.fail_after(timeout):
            message, code, why = await send_call(path, headers, body)
        if code == grpc.Code.OK and message is not None:
            return answer.FromString(message)
    except trio.TooSlowError:
        code = grpc.Code.DEADLINE_EXCEEDED
    except (ProtocolError, DecodeError) as error:
        raise StreamError(f"the runtime at {path} does not speak CRI: {error}") from None
    if code == grpc.Code.DEADLINE_EXCEEDED:
        raise Unavailable(f"the runtime at {path} did not answer within {timeout:g} s")
    if code == grpc.Code.UNIMPLEMENTED:
        why += "; it must serve CRI v1"
    raise RpcError(code, f"the runtime at {path} refused {method}: {why}")
