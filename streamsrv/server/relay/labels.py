"""The fixed sets from which the metrics of CRI calls take their labels."""

# The methods of RuntimeService and ImageService in CRI v1
_METHODS = frozenset(
    """
    Version Status RuntimeConfig UpdateRuntimeConfig GetContainerEvents
    RunPodSandbox StopPodSandbox RemovePodSandbox PodSandboxStatus ListPodSandbox
    UpdatePodSandboxResources PodSandboxStats ListPodSandboxStats
    CreateContainer StartContainer StopContainer RemoveContainer ListContainers ContainerStatus
    UpdateContainerResources ReopenContainerLog CheckpointContainer
    ContainerStats ListContainerStats ListMetricDescriptors ListPodSandboxMetrics
    ExecSync Exec Attach PortForward
    CheckpointPod RestorePod StreamPodSandboxes StreamContainers StreamContainerStats
    StreamPodSandboxStats StreamPodSandboxMetrics StreamImages
    ListImages ImageStatus PullImage RemoveImage ImageFsInfo
    """.split()  # noqa: SIM905
)
# gRPC's status codes in order, as the kubelet's own messages spell them
_CODES = """
    OK Canceled Unknown InvalidArgument DeadlineExceeded NotFound AlreadyExists PermissionDenied
    ResourceExhausted FailedPrecondition Aborted OutOfRange Unimplemented Internal Unavailable
    DataLoss Unauthenticated
""".split()  # noqa: SIM905
_CODE_NAMES = {b"%d" % number: name for number, name in enumerate(_CODES)}


def method_label(path: str) -> str:
    return name if (name := path.rpartition("/")[2]) in _METHODS else "other"


def code_label(status: bytes | None) -> str:
    """`status` is the call's `grpc-status`, or None if the kubelet left before it came."""
    return "Canceled" if status is None else _CODE_NAMES.get(status, "Unknown")
