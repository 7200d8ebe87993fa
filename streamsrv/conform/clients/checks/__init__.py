"""All the checks of a client."""

from collections.abc import Sequence

from streamsrv.conform.check import Check
from streamsrv.conform.clients.trial import Trial
from . import endings, framing, requests, streams

_FAMILIES = (
    *(requests.request, requests.refusal, streams.output, streams.stdin),
    *(framing.ping, framing.spdy, framing.websocket, endings.status, endings.cut, endings.once),
)

CLIENT_CHECKS: Sequence[Check[Trial]] = [check for family in _FAMILIES for check in family.checks]
