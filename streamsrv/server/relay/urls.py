"""The relay's answers to Exec, Attach and PortForward: one-time URLs that lead to a worker."""

import logging
from collections.abc import Awaitable, Callable

import trio
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from streamsrv.common.errors import NotFound, Refused, StreamError, Unavailable
from streamsrv.common.options import is_builtin
from streamsrv.protocols.grpc import Code
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.server.observe.serverledger import ServerLedger
from streamsrv.server.request import Request, StreamingCall, check_command
from streamsrv.server.runtime.cri import api_pb2 as api
from streamsrv.server.settings import Settings
from streamsrv.server.tokens import Tokens

logger = logging.getLogger(__name__)

USER = "cri-socket"  # CRI carries no identity
_CriRequest = api.ExecRequest | api.AttachRequest | api.PortForwardRequest
_REQUESTS: dict[str, type[_CriRequest]] = {
    "Exec": api.ExecRequest,
    "Attach": api.AttachRequest,
    "PortForward": api.PortForwardRequest,
}
METHODS = tuple(_REQUESTS)
# How long a call waits for a worker. Both are longer than it takes to start one.
FALLBACK_AFTER = 2
REFUSAL_AFTER = 5

# Returns if a worker can serve the call. Raises `Unavailable` if only the runtime might.
CheckCall = Callable[[StreamingCall], Awaitable[None]]


class StreamingUrls:
    """Decides who serves each of the kubelet's streaming calls. The relay owns it."""

    def __init__(
        self,
        settings: Settings,
        base: str,
        tokens: Tokens[StreamingCall],
        ledger: ServerLedger,
        check: CheckCall,
    ) -> None:
        is_observed = settings.audit_log or settings.record_dir or settings.require_identity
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
        parsed = _parse(_REQUESTS[method], message)
        call = _as_call(parsed)
        needs_worker = self._has_builtins and is_builtin(call.request.command)
        may_fall_back = self._may_fall_back and not needs_worker
        timeout = FALLBACK_AFTER if may_fall_back else REFUSAL_AFTER
        why = f"no worker answered within {timeout} s"
        with trio.move_on_after(timeout):
            try:
                _check_fields(parsed)
                await self._check(call)
            except Unavailable as error:
                why = str(error)
            else:
                url = f"{self._base}/{call.request.verb}/{self._tokens.issue(call)}"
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


def _check_fields(parsed: _CriRequest) -> None:
    """A newer kubelet may ask for more, such as variables. It must not go without unawares."""
    if len(unknown := UnknownFieldSet(parsed)):
        number = unknown[0].field_number
        raise Unavailable(f"the call has field {number}, which this streamsrv does not know")


def _as_call(call: _CriRequest) -> StreamingCall:
    if isinstance(call, api.PortForwardRequest):
        if not all(0 < port <= 0xFFFF for port in call.port):
            raise Refused(400, "a port must be from 1 to 65535")
        if not call.pod_sandbox_id:
            raise Refused(400, "missing required pod_sandbox_id")
        request = Request(user=USER, verb="portforward", ports=list(call.port))
        return StreamingCall(request, call.pod_sandbox_id)
    verb, stdio, command = "attach", _stdio(call), []
    if isinstance(call, api.ExecRequest):
        verb, command = "exec", list(call.cmd)
        check_command(command)
    if not call.container_id:
        raise Refused(400, "missing required container_id")
    request = Request(user=USER, verb=verb, command=command, stdio=stdio)
    return StreamingCall(request, call.container_id)


def _parse(kind: type[_CriRequest], message: bytes) -> _CriRequest:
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
