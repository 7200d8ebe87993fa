"""Prometheus metrics. Every label value comes from a fixed set, never from a request's text."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping

import prometheus_client as prometheus
import trio
from prometheus_client import Counter, Gauge, Histogram, Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

_REFUSAL_REASONS = (
    *("tls", "unauthenticated", "forbidden", "bad_request", "not_found", "too_large"),
    *("too_many_sessions", "too_many_connections", "unavailable", "error"),
)
_CRI_BUCKETS = 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60
_SUMMED = (
    *("process_cpu_seconds_total", "process_open_fds"),
    *("process_resident_memory_bytes", "process_virtual_memory_bytes"),
)


class Metrics(Collector):
    """The metrics of one server, in a registry of their own. The ledger owns them.

    Whoever knows of workers or certificates sets `worker_pids` or `certificate_expiries`. Those
    functions are called in a thread.
    """

    def __init__(self) -> None:
        self.worker_pids: Callable[[], Iterable[int]] = tuple
        self.certificate_expiries: Callable[[], Mapping[str, float]] = dict
        self._registry = registry = prometheus.CollectorRegistry()
        self._rendering = trio.CapacityLimiter(1)
        self._cpu_of_workers: dict[int, float] = {}
        self._cpu_of_past_workers = 0.0
        registry.register(self)

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(name, help, labels, "streamsrv", registry=registry)

        def gauge(name: str, help: str, *labels: str) -> Gauge:
            return Gauge(name, help, labels, "streamsrv", registry=registry)

        self.sessions = counter(
            "sessions", "Sessions that have ended.", "verb", "transport", "protocol", "outcome"
        )
        self.active = gauge("active_sessions", "Sessions under way.", "verb")
        self.bytes = counter(
            "bytes", "User data carried, in from clients and out to them.", "verb", "direction"
        )
        self.start_latency = Histogram(
            "streamsrv_session_start_seconds",
            "From the admission of an exec or attach to its running process.",
            ["verb"],
            registry=registry,
        )
        self.refusals = counter("refusals", "Refused requests and connections.", "reason")
        self.tasks = gauge("tasks", "Live trio tasks.")
        self.buffer_bytes = gauge("buffer_bytes", "What sessions hold in buffers.")
        self.buffer_budget = gauge("buffer_budget_bytes", "The value of --buffer-budget.")
        self.dropped_log_lines = counter("dropped_log_lines", "Lines that stderr did not take.")

        self.jobs = counter("jobs", "Jobs that have ended.", "outcome")
        self.running_jobs = gauge("running_jobs", "Jobs that are running.")
        self.spool_bytes = gauge("job_spool_bytes", "The output that is kept for all jobs.")

        self.part_up = gauge("part_up", "Whether a part of the server works.", "part")
        self.workers = gauge("workers", "Worker processes, old ones included.")
        self.worker_restarts = counter("worker_restarts", "Workers that were lost.", "cause")
        self.reloads = counter("reloads", "Reloads that have ended.", "outcome")

        self.cri_calls = counter("cri_calls", "The kubelet's calls that have ended.", "method")
        self.cri_errors = counter("cri_errors", "Those that did not end in OK.", "method", "code")
        self.cri_latency = Histogram(
            "streamsrv_cri_call_seconds",
            "From the start of a kubelet's call to its end.",
            ["method"],
            registry=registry,
            buckets=_CRI_BUCKETS,
        )
        self.cri_fallbacks = counter(
            "cri_fallbacks", "Streaming calls that went to the runtime, not a worker.", "method"
        )

        # A series that starts at its first event would hide that event from `increase()`.
        for metric, values in (
            (self.refusals, _REFUSAL_REASONS),
            (self.worker_restarts, ("died", "frozen")),
            (self.jobs, ("completed", "failed")),
            (self.reloads, ("completed", "failed")),
            (self.cri_fallbacks, ("Exec", "Attach", "PortForward")),
        ):
            for value in values:
                metric.labels(value)

    async def render(self) -> bytes:
        return await trio.to_thread.run_sync(
            prometheus.generate_latest,
            self._registry,
            abandon_on_cancel=True,
            limiter=self._rendering,
        )

    def collect(self) -> Iterator[Metric]:
        """The metrics that are read from files at each scrape."""
        expiry = GaugeMetricFamily(
            "streamsrv_certificate_expiry_timestamp_seconds",
            "When each certificate expires.",
            labels=["certificate"],
        )
        for name, time in self.certificate_expiries().items():
            expiry.add_metric([name], time)
        yield expiry
        yield from self._process_metrics()

    def _process_metrics(self) -> Iterator[Metric]:
        """The usual `process_*` metrics, with the workers' use added to the server's own."""
        workers = {
            pid: {s.name: s.value for metric in _of_process(pid) for s in metric.samples}
            for pid in self.worker_pids()
        }
        cpu = {pid: use[_SUMMED[0]] for pid, use in workers.items() if _SUMMED[0] in use}
        # A counter must not fall when a worker exits.
        self._cpu_of_past_workers += sum(s for p, s in self._cpu_of_workers.items() if p not in cpu)
        self._cpu_of_workers = cpu
        others = [*workers.values(), {_SUMMED[0]: self._cpu_of_past_workers}]
        for metric in _of_process(os.getpid()):
            metric.samples = [
                sample._replace(value=sample.value + sum(o.get(sample.name, 0) for o in others))
                if sample.name in _SUMMED
                else sample
                for sample in metric.samples
            ]
            yield metric


def _of_process(pid: int) -> Iterable[Metric]:
    return prometheus.ProcessCollector(pid=lambda: pid, registry=None).collect()
