"""The query of a log request, in either dialect."""

import re
import time

from streamsrv.common.errors import Refused
from streamsrv.protocols import crilog
from streamsrv.server.session.logs import LogOptions
from .exchange import Exchange

_STREAMS = {"All": (b"stdout", b"stderr"), "Stdout": (b"stdout",), "Stderr": (b"stderr",)}


def is_true(value: str | None) -> bool:
    """As the API server reads a boolean: even `no` and the empty value are true."""
    return value is not None and value.lower() not in ("0", "false")


def integer(exchange: Exchange, name: str) -> int | None:
    if not (text := exchange.parameter(name)):
        return None
    if not re.fullmatch(r"[-+]?[0-9]{1,18}", text):
        raise Refused(400, f"{name}: {text[:64]!r} is not an integer")
    return int(text)


def parse_log_options(exchange: Exchange, pod_name: str) -> LogOptions:
    """Raises `Refused`: 400 for what cannot be parsed, 422 for what is out of range."""

    def invalid(why: str) -> Refused:
        return Refused(422, f'PodLogOptions "{pod_name}" is invalid: {why}')

    def at_least(name: str, least: int) -> int | None:
        if (value := integer(exchange, name)) is not None and value < least:
            bound = "greater than 0" if least else "greater than or equal to 0"
            raise invalid(f"{name}: Invalid value: {value}: must be {bound}")
        return value

    since = None
    if text := exchange.parameter("sinceTime"):
        if (since := crilog.parse_time(text.encode(errors="replace"))) is None:
            raise Refused(400, f"sinceTime: {text[:64]!r} is not an RFC 3339 time")
    if seconds := at_least("sinceSeconds", 1):
        if since is not None:
            raise invalid(
                "Forbidden: at most one of `sinceTime` or `sinceSeconds` may be specified"
            )
        since = time.time_ns() - seconds * 10**9
    if (stream := exchange.parameter("stream") or "All") not in _STREAMS:
        raise invalid(f'stream: Unsupported value: "{stream[:64]}": use All, Stdout or Stderr')
    tail_lines = at_least("tailLines", 0)
    if tail_lines is not None and stream != "All":
        raise invalid("Forbidden: specific `Stream` and `TailLines` are mutually exclusive")
    return LogOptions(
        follow=is_true(exchange.parameter("follow")),
        previous=is_true(exchange.parameter("previous")),
        timestamps=is_true(exchange.parameter("timestamps")),
        tail_lines=tail_lines,
        since=since,
        limit_bytes=at_least("limitBytes", 1),
        streams=_STREAMS[stream],
    )
