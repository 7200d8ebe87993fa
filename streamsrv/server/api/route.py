"""What the kubelet's routes and the API server's have in common."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from streamsrv.common.errors import Refused
from streamsrv.common.pods import Container, Pod
from streamsrv.server.request import Action
from .exchange import Exchange

_MAX_NAME = 253


@dataclass(frozen=True)
class Route:
    """What a path leads to: the permission that it needs, its handler and its methods."""

    action: Action
    handle: Callable[[], Awaitable[None]]
    methods: tuple[str, ...] = ("GET",)


UPGRADE_METHODS = ("GET", "POST")


def describe_target(
    exchange: Exchange, verb: str, namespace: str, pod: str, container: str = ""
) -> None:
    """The client is not authenticated yet, so the names are truncated for the audit log's sake."""
    names = {"namespace": namespace, "pod": pod, "container": container}
    exchange.describe(
        verb=verb,
        command=exchange.query.get("command", []) if verb == "exec" else (),
        **{field: name[:_MAX_NAME] for field, name in names.items()},
    )


def is_running(container: Container | None) -> bool:
    return container is not None and container.state == "running"


def running_container(pod: Pod, name: str, verb: str) -> Container:
    container = pod.container(name)
    if container and is_running(container):
        return container
    if verb == "attach":
        raise Refused(500, f"container {name} not found in pod {pod.name}_{pod.namespace}")
    raise Refused(500, f'container not found ("{name}")')
