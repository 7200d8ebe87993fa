"""Prometheus metrics. Every label value comes from a fixed set, never from a request's text."""

from typing import Any

import prometheus_client as prometheus
from prometheus_client import Counter, Gauge, Histogram

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SESSION_VERBS = ("exec", "attach", "run", "portforward", "logs")
_REFUSAL_REASONS = (
    *("tls", "unauthenticated", "forbidden", "bad_request", "not_found", "too_large"),
    *("too_many_sessions", "too_many_connections", "unavailable", "error"),
)


class Metrics:
    """The metrics of one server, in a registry of their own. The ledger owns and updates them."""

    def __init__(self) -> None:
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        ours: dict[str, Any] = {"namespace": "streamsrv", "registry": self._registry}
        by_outcome = ["verb", "transport", "protocol", "outcome"]
        self.sessions = Counter("sessions", "Sessions that have ended.", by_outcome, **ours)
        self.active = Gauge("active_sessions", "Sessions under way.", ["verb"], **ours)
        carried = "User data carried, in from clients and out to them."
        self.bytes = Counter("bytes", carried, ["verb", "direction"], **ours)
        latency = "From the admission of an exec or attach to its running process."
        self.start_latency = Histogram("session_start_seconds", latency, ["verb"], **ours)
        self.refusals = Counter("refusals", "Refused requests and connections.", ["reason"], **ours)
        self.tasks = Gauge("tasks", "Live trio tasks.", **ours)
        # A series that starts at its first event would hide that event from `increase()`.
        for verb in SESSION_VERBS:
            self.active.labels(verb)
        for reason in _REFUSAL_REASONS:
            self.refusals.labels(reason)

    def render(self) -> bytes:
        return prometheus.generate_latest(self._registry)
