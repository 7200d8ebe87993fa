"""The relay's socket. It answers Exec, Attach and PortForward, and passes all other calls on."""

import logging
from contextlib import closing, suppress
from pathlib import Path

import trio

from streamsrv.common.errors import ConfigError, StreamError, Unavailable, describe
from streamsrv.common.tasks import STREAM_GONE
from streamsrv.common.values import socket_path
from streamsrv.protocols import grpc
from streamsrv.protocols.errors import ProtocolError
from streamsrv.server.observe.metrics import Metrics
from streamsrv.server.runtime.cri.rpc import connect, send_call
from streamsrv.server.unix.sockets import listen_unix, peer_process
from streamsrv.wire.transport.accept import accept_forever
from streamsrv.wire.transport.http2 import Http2Connection, Http2Stream
from streamsrv.wire.transport.sockets import SocketLink
from .labels import code_label, method_label
from .passthrough import Passthrough, RelayedCall
from .urls import StreamingUrls, status_of

logger = logging.getLogger(__name__)

_OK = b"%d" % grpc.Code.OK
_DEADLINE_MARGIN = 1  # so that the client or the runtime reports an expired deadline before we do
_REFUSAL_TIMEOUT = 2  # short, since the runtime may be back by the time that a call comes


class Relay:
    """Serves the kubelet's connections, and answers its streaming calls.

    The server owns it, and runs `run` in a task.
    """

    def __init__(self, runtime_endpoint: str, urls: StreamingUrls, metrics: Metrics) -> None:
        self._upstream = socket_path(runtime_endpoint)
        self._urls = urls
        self._metrics = metrics
        self._kubelets: dict[SocketLink, int] = {}

    @property
    def kubelet_pids(self) -> list[int]:
        """The clients that are connected, and have had the runtime's status through the relay."""
        return sorted(set(self._kubelets.values()))

    async def run(self, endpoint: str, task_status: trio.TaskStatus[None]) -> None:
        path = Path(socket_path(endpoint))
        if path.resolve() == Path(self._upstream).resolve():
            raise ConfigError("--cri-listen and --runtime-endpoint must be different sockets")
        with listen_unix(path) as listener:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(accept_forever, listener, nursery, self._serve)
                logger.info("serving CRI on %s", path)
                task_status.started()

    async def _serve(self, link: SocketLink, address: str) -> None:
        def count(call: RelayedCall, status: bytes | None) -> None:
            self._count(call, status)
            if status == _OK and call.method == "Status":
                self._kubelets[link] = pid

        pid, _ = peer_process(link.socket)
        try:
            runtime = await connect(self._upstream)
        except Unavailable as error:
            return await self._refuse(link, error)
        try:
            with closing(runtime):
                await Passthrough(link, runtime, self._answer, count).run()
        except ProtocolError as error:
            logger.warning("dropped a connection to the CRI socket: %s", error)
        finally:
            self._kubelets.pop(link, None)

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
