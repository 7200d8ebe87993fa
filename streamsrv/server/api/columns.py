"""The columns of `kubectl get pods`, worked out from a pod's JSON by an API server's rules."""

from datetime import UTC, datetime

from .objects import Json

POD_COLUMNS = ("Name", "Ready", "Status", "Restarts", "Age")
WIDE_POD_COLUMNS = ("IP", "Node", "Nominated Node", "Readiness Gates")

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "y": 365 * 86400}
# An age below so many of that unit is written in these units.
_AGE_FORMATS = (
    (2, "m", "s"),
    (10, "m", "ms"),
    (3, "h", "m"),
    (8, "h", "hm"),
    (2, "d", "h"),
    (8, "d", "dh"),
    (2, "y", "d"),
    (8, "y", "yd"),
)


def pod_cells(pod: Json) -> list[str]:
    spec, status = pod["spec"], pod["status"]
    sidecars = {c["name"] for c in spec.get("initContainers", []) if c.get("restartPolicy")}
    holding = {c["type"] for c in status.get("conditions", []) if c["status"] == "True"}
    passed, blocking = _init_progress(status.get("initContainerStatuses", []), sidecars)
    summary = status.get("reason") or status.get("phase", "")
    if blocking:
        progress = f"{len(passed)}/{len(spec['initContainers'])}"
        summary = f"Init:{_why_stopped(blocking).replace('PodInitializing', '') or progress}"
    ready = sum(c["ready"] for c in passed if c["name"] in sidecars)
    if blocking and "Initialized" not in holding:
        counted = [*passed, blocking]
    else:
        ordinary = status.get("containerStatuses", [])
        counted = ordinary + [c for c in [*passed, blocking] if c and c["name"] in sidecars]
        ready += sum(map(_is_serving, ordinary))
        summary = _summary(ordinary, "Ready" in holding) or summary
    if "deletionTimestamp" in pod["metadata"] and status["phase"] not in ("Succeeded", "Failed"):
        summary = "Terminating"
    gates = [gate["conditionType"] in holding for gate in spec.get("readinessGates", [])]
    return [
        pod["metadata"]["name"],
        f"{ready}/{len(spec['containers']) + len(sidecars)}",
        summary,
        _restarts(counted),
        age(pod["metadata"].get("creationTimestamp")),
        status.get("podIP") or "<none>",
        spec.get("nodeName") or "<none>",
        status.get("nominatedNodeName") or "<none>",
        f"{sum(gates)}/{len(gates)}" if gates else "<none>",
    ]


def _init_progress(statuses: list[Json], sidecars: set[str]) -> tuple[list[Json], Json | None]:
    """The init containers that have let the next one start, and the first that has not."""
    for index, status in enumerate(statuses):
        has_succeeded = status["state"].get("terminated", {}).get("exitCode") == 0
        if not (has_succeeded or (status["name"] in sidecars and status.get("started"))):
            return statuses[:index], status
    return statuses, None


def _is_serving(status: Json) -> bool:
    return bool(status["ready"]) and "running" in status["state"]


def _why_stopped(status: Json) -> str:
    """Empty for a container that runs."""
    if (ended := status["state"].get("terminated")) is None:
        return str(status["state"].get("waiting", {}).get("reason", ""))
    if reason := ended.get("reason"):
        return str(reason)
    return f"Signal:{ended['signal']}" if ended.get("signal") else f"ExitCode:{ended['exitCode']}"


def _summary(statuses: list[Json], is_ready: bool) -> str:
    """The first container that is not running speaks for the pod, unless it merely completed."""
    reason = next(filter(None, map(_why_stopped, statuses)), "")
    if reason != "Completed":
        return reason
    serving = any(map(_is_serving, statuses))
    if serving and is_ready:
        return "Running"
    failed = [c for c in statuses if c["state"].get("terminated", {}).get("exitCode")]
    if failed:
        return _why_stopped(failed[0])
    return "NotReady" if serving else reason


def _restarts(statuses: list[Json]) -> str:
    count = sum(status["restartCount"] for status in statuses)
    ends = [c.get("lastState", {}).get("terminated", {}).get("finishedAt") for c in statuses]
    latest = max(filter(None, ends), default=None)
    return f"{count} ({age(latest)} ago)" if count and latest else str(count)


def age(since: str | None) -> str:
    if not since:
        return "<unknown>"
    seconds = max(0, int((datetime.now(UTC) - datetime.fromisoformat(since)).total_seconds()))
    fitting = (units for count, of, units in _AGE_FORMATS if seconds < count * _SECONDS[of])
    text = ""
    for unit in next(fitting, "y"):
        count, seconds = divmod(seconds, _SECONDS[unit])
        text += f"{count}{unit}" if count or not text else ""
    return text
