"""How many jobs, and how much of their output, a pod, a namespace and the node may have. No I/O."""

from dataclasses import dataclass

from streamsrv.common import limits
from streamsrv.common.errors import StreamError
from streamsrv.server.settings import Settings
from .calls import Scope

# A running job has this much space to itself, so that a reader always gets its output.
LEAST_ALLOWANCE = 64 * limits.KiB


@dataclass
class Quota:
    """Names or bytes that several jobs share."""

    limit: int
    used: int = 0

    @property
    def room(self) -> int:
        return self.limit - self.used


class _NamespaceQuota(Quota):
    """A namespace's part of the node's quota: half of what the other namespaces leave.

    So however much one takes, as much again is there for the rest. It can always have `least`.
    """

    def __init__(self, node: Quota, least: int) -> None:
        super().__init__(node.limit)
        self._node = node
        self._least = least

    @property
    def room(self) -> int:
        half = (self._node.room + self.used) // 2
        return max(half, self._least) - self.used


@dataclass
class _Holdings:
    """What the jobs of a pod, a namespace or the node have."""

    names: Quota
    space: Quota


class Quotas:
    """The quotas of all jobs. The job table owns it, and calls `release` for each `add`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._node = _Holdings(Quota(settings.max_jobs), Quota(settings.job_spool_total))
        self._namespaces: dict[str, _Holdings] = {}
        self._pods: dict[tuple[str, str, str], _Holdings] = {}

    def admit(self, scope: Scope, storage_limit: int | None) -> None:
        """Raises `StreamError` if there is no room for one more job in this pod."""
        pod, namespace, node = self._holdings(scope)
        pod.space.limit, pod_flag = self._settings.job_spool_per_pod, "--job-spool-per-pod"
        if storage_limit is not None and storage_limit < pod.space.limit:
            pod.space.limit, pod_flag = storage_limit, "its ephemeral-storage"
        in_pod, in_namespace = f"pod {scope.pod}", f"namespace {scope.namespace}"
        for quota, needed, who, limit in (
            (pod.names, 1, in_pod, "the limit of --max-jobs-per-pod"),
            (pod.space, LEAST_ALLOWANCE, in_pod, f"the limit of {pod_flag}"),
            (node.names, 1, "this node", "the limit of --max-jobs"),
            (node.space, LEAST_ALLOWANCE, "this node", "the limit of --job-spool-total"),
            (namespace.names, 1, in_namespace, "its share of --max-jobs"),
            (namespace.space, LEAST_ALLOWANCE, in_namespace, "its share of --job-spool-total"),
        ):
            if quota.room < needed:
                what = "jobs" if needed == 1 else "bytes of output"
                raise StreamError(
                    f"{who} has {quota.used} {what}, and no room for more within {limit}; "
                    "remove finished jobs with streamsrv:rm"
                )

    def add(self, scope: Scope, storage_limit: int | None) -> list[Quota]:
        """Count a job, and return the quotas that its spool is to use."""
        holdings = pod, namespace, _ = self._holdings(scope)
        self._pods[scope.pod_key], self._namespaces[scope.namespace] = pod, namespace
        if storage_limit is not None:
            pod.space.limit = min(storage_limit, self._settings.job_spool_per_pod)
        for each in holdings:
            each.names.used += 1
        return [each.space for each in holdings]

    def release(self, scope: Scope) -> None:
        holdings = pod, namespace, _ = self._holdings(scope)
        for each in holdings:
            each.names.used -= 1
        if not pod.names.used:
            del self._pods[scope.pod_key]
        if not namespace.names.used:
            del self._namespaces[scope.namespace]

    def _holdings(self, scope: Scope) -> tuple[_Holdings, _Holdings, _Holdings]:
        settings, node = self._settings, self._node
        pod = self._pods.get(scope.pod_key) or _Holdings(
            Quota(settings.max_jobs_per_pod), Quota(settings.job_spool_per_pod)
        )
        namespace = self._namespaces.get(scope.namespace) or _Holdings(
            _NamespaceQuota(node.names, 1), _NamespaceQuota(node.space, LEAST_ALLOWANCE)
        )
        return pod, namespace, node
