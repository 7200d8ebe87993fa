"""Prometheus metrics. Every label value comes from a fixed set, never from a request's text."""

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SESSION_VERBS = ("exec", "attach", "run", "portforward", "logs")
_REFUSAL_REASONS = (
    *("tls", "unauthenticated", "forbidden", "bad_request", "not_found", "too_large"),
    *("too_many_sessions", "too_many_connections", "unavailable", "error"),
)


class Metrics:
    """The metrics of one server, in a registry of their own. The ledger owns and updates them."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.sessions = Counter(
            "streamsrv_sessions",
            "Sessions that have ended.",
            ["verb", "transport", "protocol", "outcome"],
            registry=registry,
        )
        self.active = Gauge(
            "streamsrv_active_sessions", "Sessions under way.", ["verb"], registry=registry
        )
        self.bytes = Counter(
            "streamsrv_bytes",
            "User data carried, in from clients and out to them.",
            ["verb", "direction"],
            registry=registry,
        )
        self.start_latency = Histogram(
            "streamsrv_session_start_seconds",
            "From the admission of an exec or attach to its running process.",
            ["verb"],
            registry=registry,
        )
        self.refusals = Counter(
            "streamsrv_refusals", "Refused requests and connections.", ["reason"], registry=registry
        )
        self.tasks = Gauge("streamsrv_tasks", "Live trio tasks.", registry=registry)
        # A series that starts at its first event would hide that event from `increase()`.
        for verb in SESSION_VERBS:
            self.active.labels(verb)
        for reason in _REFUSAL_REASONS:
            self.refusals.labels(reason)

    def render(self) -> bytes:
        return generate_latest(self._registry)
