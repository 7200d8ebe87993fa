"""The relay's socket. It answers Exec, Attach and PortForward, and passes all other calls on."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import h2.errors
import trio

from ..errors import ConfigError, StreamError, describe
from ..observe.metrics import Metrics
from ..protocols import grpc
from ..protocols.errors import ProtocolError
from ..runtime.cri.rpc import SERVICE, open_call, receive_message
from ..settings import socket_path
from ..tasks import STREAM_GONE, background
from ..transport.accept import accept_forever
from ..transport.http2 import Http2Connection, Http2Stream
from ..transport.sockets import SocketLink
from .labels import code_label, method_label
from .urls import METHODS, StreamingUrls, status_of

logger = logging.getLogger(__name__)

_DEADLINE_MARGIN = 1  # so that the client or the runtime reports an expired deadline before we do


async def serve_cri(
    endpoint: str,
    runtime_endpoint: str,
    urls: StreamingUrls,
    metrics: Metrics,
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Serve CRI at `endpoint` until cancelled."""
    path, upstream = Path(socket_path(endpoint)), socket_path(runtime_endpoint)
    if path.resolve() == Path(upstream).resolve():
        raise ConfigError("--cri-listen and --runtime-endpoint must be different sockets")
    relay = _Relay(upstream, urls, metrics)
    with _listen_unix(path) as listener:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(accept_forever, listener, nursery, relay.serve)
            logger.info("serving CRI on %s", path)
            task_status.started()


@contextmanager
def _listen_unix(path: Path) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if path.is_socket() and _is_abandoned(path):
                path.unlink()
            os.fchmod(listener.fileno(), 0o600)  # the file is made with the socket's mode
            listener.bind(str(path))
        except OSError as error:
            raise ConfigError(f"cannot listen on {path}: {error.strerror or error}") from None
        try:
            listener.listen(socket.SOMAXCONN)
            yield listener
        finally:
            path.unlink(missing_ok=True)


def _is_abandoned(path: Path) -> bool:
    """Whether the socket file was left behind by a server that no longer listens."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            return True
    return False


class _Relay:
    """Serves the kubelet's connections, with a task for each call. `serve_cri` owns it."""

    def __init__(self, upstream: str, urls: StreamingUrls, metrics: Metrics) -> None:
        self._upstream = upstream
        self._urls = urls
        self._metrics = metrics

    async def serve(self, link: SocketLink, address: str) -> None:
        connection = Http2Connection(link, client=False)
        async with background() as calls:
            connection.on_request = lambda stream: calls.start_soon(self._serve_call, stream)
            async with connection.running():
                await connection.ended.wait()

    async def _serve_call(self, stream: Http2Stream) -> None:
        call, began = _IncomingCall(stream), trio.current_time()
        with suppress(*STREAM_GONE), trio.CancelScope() as scope:
            stream.on_reset = scope.cancel
            try:
                with trio.fail_after(grpc.parse_timeout(call.headers) + _DEADLINE_MARGIN):
                    await self._answer_or_relay(call, stream)
            except trio.TooSlowError:
                call.finish(grpc.status_headers(grpc.Code.DEADLINE_EXCEEDED, "deadline exceeded"))
            except StreamError as error:
                call.finish(grpc.status_headers(status_of(error), str(error)))
            except (ProtocolError, OSError) as error:
                call.finish(grpc.status_headers(grpc.Code.INTERNAL, describe(error)))
            except STREAM_GONE:
                raise
            except Exception:  # the kubelet's other calls share this connection, and must go on
                logger.exception("a call of %s hit a bug", method_label(call.method))
                call.finish(grpc.status_headers(grpc.Code.INTERNAL, "see streamsrv's log"))
        stream.reset(h2.errors.ErrorCodes.NO_ERROR)
        self._count(call, trio.current_time() - began)

    async def _answer_or_relay(self, call: "_IncomingCall", stream: Http2Stream) -> None:
        if call.method not in METHODS:
            return await call.relay(self._upstream)
        request = await receive_message(stream) or b""
        if (response := await self._urls.answer(call.method, request)) is None:
            await call.relay(self._upstream, grpc.encode_message(request))
        else:
            await call.answer(response)

    def _count(self, call: "_IncomingCall", seconds: float) -> None:
        method, code = method_label(call.method), code_label(call.status)
        self._metrics.cri_calls.labels(method).inc()
        self._metrics.cri_latency.labels(method).observe(seconds)
        if code != "OK":
            self._metrics.cri_errors.labels(method, code).inc()


class _IncomingCall:
    """One gRPC call from the kubelet, owned by the task that serves it.

    Call either `answer` or `relay`. If that raises, call `finish` with an error status.
    """

    def __init__(self, stream: Http2Stream) -> None:
        self.headers = stream.headers or []
        path = dict(self.headers).get(b":path", b"").decode("latin-1")
        self.method = path.removeprefix(SERVICE)
        self.status: bytes | None = None  # the `grpc-status` with which it has ended
        self._stream = stream
        self._responded = False

    async def answer(self, message: bytes) -> None:
        self._respond(list(grpc.RESPONSE_HEADERS))
        await self._stream.send_all(grpc.encode_message(message))
        self.finish(grpc.status_headers(grpc.Code.OK))

    async def relay(self, path: str, already_read: bytes = b"") -> None:
        async with open_call(path, self.headers) as upstream, background() as nursery:
            nursery.start_soon(self._relay_request, upstream, already_read)
            headers = await upstream.receive_headers()
            if b"grpc-status" in dict(headers):  # an early error comes in the only HEADERS frame
                self._responded = True
                return self.finish(headers)
            self._respond(headers)
            while data := await upstream.receive_some():
                await self._stream.send_all(data)
            if not upstream.trailers:
                raise StreamError(f"the runtime at {path} ended the call without a status")
            self.finish(upstream.trailers)

    def finish(self, status: list[grpc.Header]) -> None:
        self.status = dict(status).get(b"grpc-status", b"")
        head = [] if self._responded else grpc.RESPONSE_HEADERS
        self._stream.send_headers([*head, *status], end=True)

    def _respond(self, headers: list[grpc.Header]) -> None:
        self._responded = True
        self._stream.send_headers(headers)

    async def _relay_request(self, upstream: Http2Stream, already_read: bytes) -> None:
        with suppress(*STREAM_GONE):
            if already_read:
                await upstream.send_all(already_read)
            while data := await self._stream.receive_some():
                await upstream.send_all(data)
            await upstream.send_eof()
