"""The API server's routes, as far as pods and their streams need them. Errors are Status JSON."""

from dataclasses import dataclass
from functools import partial

from streamsrv.common.errors import Refused
from streamsrv.common.pods import Container, Pod
from streamsrv.server.request import Action
from .discovery import discover
from .exchange import Exchange
from .index import PodIndex
from .logoptions import is_true, parse_log_options
from .namespaces import NamespaceViews
from .objects import ordinary_containers
from .podviews import PodViews, pod_not_found
from .route import UPGRADE_METHODS, Route, describe_target, is_running, running_container
from .selectors import selected_name
from .selfreview import GROUP, SELF_REVIEW, review_own_access
from .streaming import Streaming, check_stdio, query_ports

PREFIXES = ("api", "apis", "version", "openapi")
_STREAMS = ("exec", "attach", "portforward")
_WRITES = {"POST": "create", "PUT": "update", "PATCH": "patch"}


@dataclass(frozen=True)
class ApiServerRoutes:
    """Maps an exchange in the API server's dialect to its `Route`. The `App` owns it."""

    streaming: Streaming
    index: PodIndex
    node: str

    def route(self, exchange: Exchange) -> Route:
        segments, is_watch = exchange.segments, False
        if segments[:3] == ["api", "v1", "watch"] and len(segments) in range(4, 8):
            segments, is_watch = [*segments[:2], *segments[3:]], True  # a watch's older spelling
        match segments:
            case ["api", "v1", "pods"]:
                return self._pods(exchange, "", "", is_watch)
            case ["api", "v1", "namespaces", namespace, "pods", *names] if len(names) < 2:
                return self._pods(exchange, namespace, "".join(names), is_watch)
            case ["api", "v1", "namespaces", namespace, "pods", name, "status"]:
                describe_target(exchange, "get", namespace, name)
                action = Action("get", "pods", ("status",), namespace, name)
                return Route(action, partial(self._view_pods, exchange, "get"))
            case ["api", "v1", "namespaces", namespace, "pods", name, "ephemeralcontainers"]:
                return _no_changes(exchange, namespace, name, "ephemeralcontainers")
            case ["api", "v1", "namespaces", namespace, "pods", name, "log"]:
                describe_target(
                    exchange, "logs", namespace, name, exchange.parameter("container") or ""
                )
                action = Action("get", "pods", ("log",), namespace, name)
                return Route(action, partial(self._logs, exchange))
            case ["api", "v1", "namespaces", namespace, "pods", name, verb] if verb in _STREAMS:
                describe_target(
                    exchange, verb, namespace, name, exchange.parameter("container") or ""
                )
                handler = self._port_forward if verb == "portforward" else self._command
                # A WebSocket upgrade is a GET, but permission to read must not allow it.
                action = Action("create", "pods", (verb,), namespace, name)
                return Route(action, partial(handler, exchange), UPGRADE_METHODS)
            case ["api", "v1", "namespaces", *names] if len(names) < 2:
                verb, name = _reading(exchange, "".join(names), is_watch)
                # An API server takes a namespace to be in itself.
                action = Action(verb, "namespaces", namespace="".join(names), name=name)
                return Route(action, partial(self._view_namespaces, exchange, verb, name))
            case ["apis", group, "v1", SELF_REVIEW.resource] if group == GROUP:
                return Route(SELF_REVIEW, partial(review_own_access, exchange), ("POST",))
        path = "/" + "/".join(exchange.segments)
        return Route(Action("get", path=path[:1024]), partial(discover, exchange, path))

    def _pods(self, exchange: Exchange, namespace: str, name: str, is_watch: bool) -> Route:
        if exchange.method in _WRITES:
            return _no_changes(exchange, namespace, name)
        verb, name = _reading(exchange, name, is_watch)
        describe_target(exchange, verb, namespace, name)
        action = Action(verb, "pods", namespace=namespace, name=name)
        return Route(action, partial(self._view_pods, exchange, verb))

    async def _view_pods(self, exchange: Exchange, verb: str) -> None:
        await PodViews(exchange, self.index, self.node).serve(verb)

    async def _view_namespaces(self, exchange: Exchange, verb: str, name: str) -> None:
        await NamespaceViews(exchange, self.index, name).serve(verb)

    async def _command(self, exchange: Exchange) -> None:
        flags = ("stdin", "stdout", "stderr", "tty")
        request = exchange.request
        pod = await self.index.find(
            request.namespace, request.pod, lambda pod: is_running(_chosen(pod, request.container))
        )
        pod, container = _resolve(exchange, pod)
        stdio = check_stdio(**{flag: is_true(exchange.parameter(flag)) for flag in flags})
        exchange.describe(stdio=stdio)
        container = running_container(pod, container.name, request.verb)
        await self.streaming.exec_or_attach(exchange, pod, container)

    async def _port_forward(self, exchange: Exchange) -> None:
        ports, request = query_ports(exchange, "ports"), exchange.request
        if not (pod := await self.index.find(request.namespace, request.pod, bool)):
            raise pod_not_found(request.pod)
        await self.streaming.port_forward(exchange, pod, ports)

    async def _logs(self, exchange: Exchange) -> None:
        request = exchange.request
        options = parse_log_options(exchange, request.pod)
        await self.index.refresh()
        pod, container = _resolve(exchange, self.index.get(request.namespace, request.pod))
        await self.streaming.logs(exchange, pod, container, options)


def _reading(exchange: Exchange, name: str, is_watch: bool) -> tuple[str, str]:
    """The verb of a request that reads, and the name of the one object that it is about, if any."""
    if is_watch or is_true(exchange.parameter("watch")):
        return "watch", name or selected_name(exchange)
    return ("get", name) if name else ("list", selected_name(exchange))


def _no_changes(exchange: Exchange, namespace: str, name: str, subresource: str = "") -> Route:
    """The refusal is not a 404, which `kubectl debug` would take for a feature that is off."""

    async def refuse() -> None:
        what = "add a debug container to a pod" if subresource else "create or change pods"
        raise Refused(405, f"streamsrv cannot {what}; that takes a cluster's API server")

    verb = _WRITES.get(exchange.method, "get")
    describe_target(exchange, verb, namespace, name)
    return Route(Action(verb, "pods", (subresource,), namespace, name), refuse, tuple(_WRITES))


def _chosen(pod: Pod, name: str) -> Container | None:
    """The named container. With no name, the only ordinary container, if there is just one."""
    main = ordinary_containers(pod)
    return main[0] if not name and len(main) == 1 else pod.container(name)


def _resolve(exchange: Exchange, pod: Pod | None) -> tuple[Pod, Container]:
    request = exchange.request
    if not pod:
        raise pod_not_found(request.pod)
    if container := _chosen(pod, request.container):
        exchange.describe(container=container.name)
        return pod, container
    if request.container:
        raise Refused(400, f"container {request.container} is not valid for pod {pod.name}")
    names = " ".join(container.name for container in ordinary_containers(pod))
    raise Refused(
        400, f"a container name must be specified for pod {pod.name}, choose one of: [{names}]"
    )
