"""The relay's answers to Exec, Attach and PortForward: one-time URLs that lead to a worker."""

import logging
from collections.abc import Awaitable, Callable

import trio
from google.protobuf.message import DecodeError

from streamsrv.common.errors import NotFound, Refused, StreamError, Unavailable
from streamsrv.common.options import is_builtin
from streamsrv.protocols.grpc import Code
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.server.observe.serverledger import ServerLedger
from streamsrv.server.request import Request, StreamingCall, check_command
from streamsrv.server.runtime.cri import api_pb2 as api
from streamsrv.server.runtime.cri.rpc import M
from streamsrv.server.settings import Settings
from .tokens import Tokens

logger = logging.getLogger(__name__)

USER = "cri-socket"  # CRI carries no identity
METHODS = ("Exec", "Attach", "PortForward")
# How long a call waits for a worker. Both are longer than it takes to start one.
FALLBACK_AFTER = 2
REFUSAL_AFTER = 5

# Returns if a worker can serve the call. Raises `Unavailable` if only the runtime might.
CheckCall = Callable[[StreamingCall], Awaitable[None]]


class StreamingUrls:
    """Decides who serves each of the kubelet's streaming calls. The relay owns it."""

    def __init__(
        self, settings: Settings, base: str, tokens: Tokens, ledger: ServerLedger, check: CheckCall
    ) -> None:
        is_observed = settings.audit_log or settings.record_dir
        self._may_fall_back = settings.cri_fallback == "allow" or (
            settings.cri_fallback == "auto" and not is_observed
        )
        self._has_builtins = settings.has_builtins(under_kubelet=True)
        self._base = base
        self._tokens = tokens
        self._ledger = ledger
        self._check = check

    async def answer(self, method: str, message: bytes) -> bytes | None:
        """The encoded response to one of `METHODS`, or None if the runtime is to give it."""
        call = _parse_call(method, message)
        needs_worker = self._has_builtins and is_builtin(call.request.command)
        may_fall_back = self._may_fall_back and not needs_worker
        timeout = FALLBACK_AFTER if may_fall_back else REFUSAL_AFTER
        why = f"no worker answered within {timeout} s"
        with trio.move_on_after(timeout):
            try:
                await self._check(call)
            except Unavailable as error:
                why = str(error)
            else:
                url = self._base + self._tokens.issue(call)
                return api.UrlResponse(url=url).SerializeToString()
        if not may_fall_back:
            if not needs_worker:
                why += ", and streamsrv lets no session bypass it (--cri-fallback)"
            self._ledger.record_refusal(call.request, "unavailable", why)
            raise Unavailable(why)
        self._ledger.metrics.cri_fallbacks.labels(method).inc()
        logger.warning(
            "%s in %.13s goes to the runtime's own server: %s", method, call.target_id, why
        )
        return None


def status_of(error: StreamError) -> int:
    """The gRPC status code for an error."""
    match error:
        case Refused():
            return Code.RESOURCE_EXHAUSTED if error.status == 429 else Code.INVALID_ARGUMENT
        case NotFound():
            return Code.NOT_FOUND
        case Unavailable():
            return Code.UNAVAILABLE
    return Code.UNKNOWN


def _parse_call(method: str, message: bytes) -> StreamingCall:
    if method == "PortForward":
        forward = _parse(api.PortForwardRequest, message)
        if not all(0 < port <= 0xFFFF for port in forward.port):
            raise Refused(400, "a port must be from 1 to 65535")
        if not forward.pod_sandbox_id:
            raise Refused(400, "missing required pod_sandbox_id")
        request = Request(user=USER, verb="portforward", ports=list(forward.port))
        return StreamingCall(request, forward.pod_sandbox_id)
    call = (
        _parse(api.ExecRequest, message) if method == "Exec" else _parse(api.AttachRequest, message)
    )
    stdio, command = _stdio(call), []
    if isinstance(call, api.ExecRequest):
        command = list(call.cmd)
        check_command(command)
    if not call.container_id:
        raise Refused(400, "missing required container_id")
    request = Request(user=USER, verb=method.lower(), command=command, stdio=stdio)
    return StreamingCall(request, call.container_id)


def _parse(kind: type[M], message: bytes) -> M:
    try:
        return kind.FromString(message)
    except DecodeError as error:
        raise Refused(400, str(error)) from None


def _stdio(call: api.ExecRequest | api.AttachRequest) -> Stdio:
    if call.tty and call.stderr:
        raise Refused(400, "tty and stderr cannot both be true")
    if not (call.stdin or call.stdout or call.stderr):
        raise Refused(400, "one of stdin, stdout, or stderr must be set")
    return Stdio(call.stdin, call.stdout, call.stderr, call.tty)
