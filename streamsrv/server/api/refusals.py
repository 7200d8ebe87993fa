"""Turning an error into an HTTP response, in the kubelet's dialect or the API server's."""

from collections.abc import Mapping
from http import HTTPStatus

from streamsrv.common.errors import NotFound, Refused, StreamError, Unavailable, Unsupported
from .exchange import Exchange, Headers

_RETRY_AFTER = "5"
_STATUS_REASONS = {410: "Expired", 422: "Invalid", 500: "InternalError"}
_METRIC_REASONS = {
    401: "unauthenticated",
    403: "forbidden",
    404: "not_found",
    413: "too_large",
    429: "too_many_sessions",
    431: "too_large",
    503: "unavailable",
}


class DetailedRefusal(Refused):
    """A refusal that also has headers, the details of a Status object, or a fixed body."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        headers: Headers = (),
        details: Mapping[str, str] | None = None,
        body: str | None = None,
    ) -> None:
        super().__init__(status, message)
        self.headers = headers
        self.details = details
        self.body = body  # sent as it is, in any dialect


def as_refusal(error: StreamError, *, kubelet: bool) -> Refused:
    match error:
        case Refused():
            return error
        case NotFound():
            return Refused(404, str(error))
        case Unsupported():
            return Refused(400, str(error))  # the API server shows the text of a 400 to its client
        case Unavailable() if not kubelet:
            return Refused(503, str(error))
    return Refused(500, str(error))


def metric_reason(status: int) -> str:
    return _METRIC_REASONS.get(status, "bad_request" if status < 500 else "error")


def status_object(refusal: Refused) -> dict[str, object]:
    code = refusal.status
    reason = _STATUS_REASONS.get(code) or HTTPStatus(code).phrase.replace(" ", "")
    status: dict[str, object] = {"kind": "Status", "apiVersion": "v1", "metadata": {}}
    status |= {"status": "Failure", "message": str(refusal), "reason": reason}
    if isinstance(refusal, DetailedRefusal) and refusal.details:
        status["details"] = refusal.details
    return {**status, "code": code}


async def refuse(exchange: Exchange, refusal: Refused, *, kubelet: bool) -> None:
    headers: list[tuple[str, str]] = []
    body = str(refusal) if kubelet else None
    if isinstance(refusal, DetailedRefusal):
        headers += refusal.headers
        body = body if refusal.body is None else refusal.body
    if refusal.status == 429:
        headers.append(("Retry-After", _RETRY_AFTER))
    if body is None:
        await exchange.respond_json(status_object(refusal), refusal.status, headers)
    else:
        await exchange.respond(refusal.status, body.encode(errors="replace"), headers=headers)
