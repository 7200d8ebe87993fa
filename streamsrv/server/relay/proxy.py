"""The relay's socket. It answers Exec, Attach and PortForward, and passes all other calls on."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import trio

from streamsrv.common.errors import ConfigError, StreamError, Unavailable, describe
from streamsrv.common.tasks import STREAM_GONE
from streamsrv.common.values import socket_path
from streamsrv.protocols import grpc
from streamsrv.protocols.errors import ProtocolError
from streamsrv.server.observe.metrics import Metrics
from streamsrv.server.runtime.cri.rpc import connect, send_call
from streamsrv.wire.transport.accept import accept_forever
from streamsrv.wire.transport.http2 import Http2Connection, Http2Stream
from streamsrv.wire.transport.sockets import SocketLink
from .labels import code_label, method_label
from .passthrough import Passthrough, RelayedCall
from .urls import StreamingUrls, status_of

logger = logging.getLogger(__name__)

_DEADLINE_MARGIN = 1  # so that the client or the runtime reports an expired deadline before we do
_REFUSAL_TIMEOUT = 2  # short, since the runtime may be back by the time that a call comes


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
    """Serves the kubelet's connections, and answers its streaming calls. `serve_cri` owns it."""

    def __init__(self, upstream: str, urls: StreamingUrls, metrics: Metrics) -> None:
        self._upstream = upstream
        self._urls = urls
        self._metrics = metrics

    async def serve(self, link: SocketLink, address: str) -> None:
        try:
            runtime = await connect(self._upstream)
        except Unavailable as error:
            return await self._refuse(link, error)
        try:
            with closing(runtime):
                await Passthrough(link, runtime, self._answer, self._count).run()
        except ProtocolError as error:
            logger.warning("dropped a connection to the CRI socket: %s", error)

    async def _refuse(self, link: SocketLink, error: Unavailable) -> None:
        """Tell the first call why. After a GOAWAY, the kubelet connects anew for the next."""

        def refuse(stream: Http2Stream) -> None:
            status = grpc.status_headers(grpc.Code.UNAVAILABLE, str(error))
            self._count(RelayedCall(stream.headers or [], trio.current_time()), status[0][1])
            with suppress(*STREAM_GONE):
                stream.send_headers([*grpc.RESPONSE_HEADERS, *status], end=True)
            connection.h2.close_connection()

        connection = Http2Connection(link, client=False)
        connection.on_request = refuse
        with trio.move_on_after(_REFUSAL_TIMEOUT):
            async with connection.running():
                await connection.ended.wait()

    async def _answer(self, call: RelayedCall) -> tuple[bytes | None, list[grpc.Header]]:
        try:
            with trio.move_on_after(grpc.parse_timeout(call.headers) + _DEADLINE_MARGIN):
                requests = list(grpc.MessageDecoder().receive(bytes(call.body)))
                response = await self._urls.answer(call.method, requests[-1] if requests else b"")
                if response is not None:
                    return response, grpc.status_headers(grpc.Code.OK)
                response, code, why = await send_call(self._upstream, call.headers, call.body)
                return response, grpc.status_headers(code, why)
            return None, grpc.status_headers(grpc.Code.DEADLINE_EXCEEDED, "deadline exceeded")
        except StreamError as error:
            return None, grpc.status_headers(status_of(error), str(error))
        except (ProtocolError, OSError) as error:
            return None, grpc.status_headers(grpc.Code.INTERNAL, describe(error))
        except Exception:  # the kubelet's other calls share this connection, and must go on
            logger.exception("a call of %s hit a bug", call.method)
            return None, grpc.status_headers(grpc.Code.INTERNAL, "see streamsrv's log")

    def _count(self, call: RelayedCall, status: bytes | None) -> None:
        method, code = method_label(call.method), code_label(status)
        self._metrics.cri_calls.labels(method).inc()
        self._metrics.cri_latency.labels(method).observe(trio.current_time() - call.began)
        if code != "OK":
            self._metrics.cri_errors.labels(method, code).inc()
