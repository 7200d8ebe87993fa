"""The kubelet's routes. Errors are plain text."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from streamsrv.common.errors import Refused
from streamsrv.common.pods import Container, Pod
from streamsrv.server.observe.ledger import METRICS_CONTENT_TYPE
from streamsrv.server.request import Action
from . import objects
from .exchange import Exchange, parse_query
from .index import PodIndex
from .logoptions import parse_log_options
from .route import UPGRADE_METHODS, Route, describe_target, is_running, running_container
from .streaming import Streaming, check_stdio, query_ports

_VERBS = {"POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}


@dataclass(frozen=True)
class KubeletRoutes:
    """Maps an exchange in the kubelet's dialect to its `Route`. The `App` owns it."""

    streaming: Streaming
    index: PodIndex
    node: str
    render_metrics: Callable[[], Awaitable[bytes]]

    def route(self, exchange: Exchange) -> Route:
        def action(*subresources: str, verb: str | None = None) -> Action:
            verb = verb or _VERBS.get(exchange.method, "get")
            return Action(verb, "nodes", subresources, name=self.node)

        # A WebSocket upgrade is a GET, but permission to read must not allow it.
        create = action("proxy", verb="create")
        match exchange.segments:
            case ["exec" | "attach" | "run" as verb, namespace, pod, *uid, name] if len(uid) < 2:
                describe_target(exchange, verb, namespace, pod, name)
                if verb == "run":
                    return Route(create, partial(self._run, exchange, uid), ("POST",))
                return Route(create, partial(self._command, exchange, uid), UPGRADE_METHODS)
            case ["portForward", namespace, pod, *uid] if len(uid) < 2:
                describe_target(exchange, "portforward", namespace, pod)
                return Route(create, partial(self._port_forward, exchange, uid), UPGRADE_METHODS)
            case ["containerLogs", namespace, pod, name]:
                describe_target(exchange, "logs", namespace, pod, name)
                return Route(action("proxy"), partial(self._logs, exchange))
            case ["pods" | "runningpods"]:
                return Route(action("pods", "proxy"), partial(self._pods, exchange))
            case ["healthz"]:
                return Route(action("healthz", "proxy"), partial(exchange.respond, 200, b"ok"))
            case ["metrics"]:
                return Route(action("metrics"), partial(self._metrics, exchange))
        return Route(action("proxy"), _no_such_page, (exchange.method,))

    async def _container(self, exchange: Exchange, uid: list[str]) -> tuple[Pod, Container]:
        """The running container that the request names. `uid` holds the path's pod UID, if any."""
        request = exchange.request
        pod = await self.index.find(
            request.namespace,
            request.pod,
            lambda pod: _has_uid(pod, uid) and is_running(pod.container(request.container)),
        )
        if not pod or not _has_uid(pod, uid):
            raise Refused(404, "pod does not exist")
        return pod, running_container(pod, request.container, request.verb)

    async def _command(self, exchange: Exchange, uid: list[str]) -> None:
        names = {"stdin": "input", "stdout": "output", "stderr": "error", "tty": "tty"}
        stdio = check_stdio(
            **{flag: exchange.parameter(name) == "1" for flag, name in names.items()}
        )
        exchange.describe(stdio=stdio)
        await self.streaming.exec_or_attach(exchange, *await self._container(exchange, uid))

    async def _run(self, exchange: Exchange, uid: list[str]) -> None:
        line = exchange.parameter("cmd") or parse_query(await exchange.body()).get("cmd", [""])[0]
        exchange.describe(command=line.split(" ") if line else [])
        await self.streaming.run(exchange, *await self._container(exchange, uid))

    async def _port_forward(self, exchange: Exchange, uid: list[str]) -> None:
        ports, request = query_ports(exchange, "port"), exchange.request
        pod = await self.index.find(request.namespace, request.pod, lambda pod: _has_uid(pod, uid))
        if not pod:
            raise Refused(404, "pod does not exist")
        if not _has_uid(pod, uid):
            raise Refused(404, "pod not found")
        await self.streaming.port_forward(exchange, pod, ports)

    async def _logs(self, exchange: Exchange) -> None:
        request = exchange.request
        if tail := exchange.parameter("tail"):
            exchange.query["tailLines"] = ["" if tail == "all" else tail]
        try:
            options = parse_log_options(exchange, request.pod)
        except Refused as error:
            why = "Invalid request." if error.status == 422 else "Unable to decode query."
            raise Refused(error.status, f'{{"message": "{why}"}}') from None
        await self.index.refresh()
        if not (pod := self.index.get(request.namespace, request.pod)):
            raise Refused(404, f'pod "{request.pod}" does not exist')
        if not (container := pod.container(request.container)):
            raise Refused(404, f'container "{request.container}" not found in pod "{request.pod}"')
        await self.streaming.logs(exchange, pod, container, options)

    async def _pods(self, exchange: Exchange) -> None:
        await self.index.refresh()
        pods = self.index.all()
        if exchange.segments == ["runningpods"]:
            pods = [pod for pod in pods if any(map(is_running, pod.containers))]
        items = [objects.pod_object(pod, self.index.version_of(pod), self.node) for pod in pods]
        await exchange.respond_json(objects.object_list("Pod", items, self.index.version))

    async def _metrics(self, exchange: Exchange) -> None:
        await exchange.respond(200, await self.render_metrics(), METRICS_CONTENT_TYPE)


def _has_uid(pod: Pod, uid: list[str]) -> bool:
    """A static pod has two: the runtime's, and that of its mirror in the cluster."""
    return uid in ([], [pod.uid]) or uid == [objects.pod_object(pod, 0, "")["metadata"].get("uid")]


async def _no_such_page() -> None:
    raise Refused(404, "404 page not found")
