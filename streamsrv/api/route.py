"""What a dialect makes of a request before anything is looked up."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ..errors import Refused
from ..pods import Container, Pod
from .access import Action
from .exchange import Exchange

_MAX_NAME = 253


@dataclass(frozen=True)
class Route:
    action: Action
    handle: Callable[[], Awaitable[None]]
    methods: tuple[str, ...] = ("GET",)


UPGRADE_METHODS = ("GET", "POST")


def describe(exchange: Exchange, verb: str, namespace: str, pod: str, container: str = "") -> None:
    """Fill in the audit entry. The names are still a stranger's text, so they are cut short."""
    entry = exchange.entry
    entry.verb = verb
    entry.namespace, entry.pod = namespace[:_MAX_NAME], pod[:_MAX_NAME]
    entry.container = container[:_MAX_NAME]


def is_running(container: Container | None) -> bool:
    return container is not None and container.state == "running"


def running_container(pod: Pod, name: str, verb: str) -> Container:
    container = pod.container(name)
    if container and is_running(container):
        return container
    if verb == "attach":
        raise Refused(500, f"container {name} not found in pod {pod.name}_{pod.namespace}")
    raise Refused(500, f'container not found ("{name}")')
