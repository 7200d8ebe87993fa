"""The kubelet's routes. Errors are plain text."""

from functools import partial

import trio

from ..errors import Refused
from ..observe import metrics
from ..pods import Container, Pod
from . import objects
from .access import Action
from .exchange import Exchange, parse_query
from .logoptions import parse_log_options
from .route import UPGRADE_METHODS, Route, describe, is_running, running_container
from .streaming import Streaming, check_stdio, query_ports

_VERBS = {"POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}


class KubeletRoutes:
    def __init__(self, streaming: Streaming, node: str) -> None:
        self._streaming = streaming
        self._index = streaming.index
        self._node = node

    def route(self, exchange: Exchange) -> Route:
        def action(*subresources: str, verb: str | None = None) -> Action:
            verb = verb or _VERBS.get(exchange.method, "get")
            return Action(verb, "nodes", subresources, name=self._node)

        # A WebSocket upgrade is a GET, but must never pass on the right to read.
        create = action("proxy", verb="create")
        match exchange.segments:
            case ["exec" | "attach" | "run" as verb, namespace, pod, *uid, name] if len(uid) < 2:
                describe(exchange, verb, namespace, pod, name)
                if verb == "run":
                    return Route(create, partial(self._run, exchange, uid), ("POST",))
                if verb == "exec":
                    exchange.entry.command = exchange.query.get("command", [])
                return Route(create, partial(self._command, exchange, uid), UPGRADE_METHODS)
            case ["portForward", namespace, pod, *uid] if len(uid) < 2:
                describe(exchange, "portforward", namespace, pod)
                return Route(create, partial(self._port_forward, exchange, uid), UPGRADE_METHODS)
            case ["containerLogs", namespace, pod, name]:
                describe(exchange, "logs", namespace, pod, name)
                return Route(action("proxy"), partial(self._logs, exchange))
            case ["pods" | "runningpods"]:
                return Route(action("pods", "proxy"), partial(self._pods, exchange))
            case ["healthz"]:
                return Route(action("healthz", "proxy"), partial(exchange.respond, 200, b"ok"))
            case ["metrics"]:
                return Route(action("metrics"), partial(self._metrics, exchange))
        return Route(action("proxy"), _no_such_page, (exchange.method,))

    async def _container(self, exchange: Exchange, uid: list[str]) -> tuple[Pod, Container]:
        entry = exchange.entry
        pod = await self._index.find(
            entry.namespace,
            entry.pod,
            lambda pod: uid in ([], [pod.uid]) and is_running(pod.container(entry.container)),
        )
        if not pod or uid not in ([], [pod.uid]):
            raise Refused(404, "pod does not exist")
        return pod, running_container(pod, entry.container, entry.verb)

    async def _command(self, exchange: Exchange, uid: list[str]) -> None:
        names = {"stdin": "input", "stdout": "output", "stderr": "error", "tty": "tty"}
        stdio = check_stdio(
            **{flag: exchange.parameter(name) == "1" for flag, name in names.items()}
        )
        pod, container = await self._container(exchange, uid)
        if exchange.entry.verb == "attach":
            await self._streaming.attach(exchange, pod, container, stdio)
        else:
            await self._streaming.exec(exchange, pod, container, exchange.entry.command, stdio)

    async def _run(self, exchange: Exchange, uid: list[str]) -> None:
        line = exchange.parameter("cmd") or parse_query(await exchange.body()).get("cmd", [""])[0]
        exchange.entry.command = line.split(" ") if line else []
        pod, container = await self._container(exchange, uid)
        await self._streaming.run(exchange, pod, container, exchange.entry.command)

    async def _port_forward(self, exchange: Exchange, uid: list[str]) -> None:
        ports, entry = query_ports(exchange, "port"), exchange.entry
        pod = await self._index.find(entry.namespace, entry.pod, lambda pod: uid in ([], [pod.uid]))
        if not pod:
            raise Refused(404, "pod does not exist")
        if uid not in ([], [pod.uid]):
            raise Refused(404, "pod not found")
        await self._streaming.port_forward(exchange, pod, ports)

    async def _logs(self, exchange: Exchange) -> None:
        entry = exchange.entry
        if tail := exchange.parameter("tail"):
            exchange.query["tailLines"] = ["" if tail == "all" else tail]
        try:
            options = parse_log_options(exchange, entry.pod)
        except Refused as error:
            why = "Invalid request." if error.status == 422 else "Unable to decode query."
            raise Refused(error.status, f'{{"message": "{why}"}}') from None
        await self._index.refresh()
        if not (pod := self._index.get(entry.namespace, entry.pod)):
            raise Refused(404, f'pod "{entry.pod}" does not exist')
        if not (container := pod.container(entry.container)):
            raise Refused(404, f'container "{entry.container}" not found in pod "{entry.pod}"')
        await self._streaming.logs(exchange, pod, container, options)

    async def _pods(self, exchange: Exchange) -> None:
        await self._index.refresh()
        pods = self._index.all()
        if exchange.segments == ["runningpods"]:
            pods = [pod for pod in pods if any(map(is_running, pod.containers))]
        items = [objects.pod_object(pod, self._index.version_of(pod), self._node) for pod in pods]
        await exchange.respond_json(objects.pod_list(items, self._index.version))

    async def _metrics(self, exchange: Exchange) -> None:
        sessions = self._streaming.sessions
        sessions.sweep()
        sessions.metrics.tasks.set(trio.lowlevel.current_statistics().tasks_living)
        await exchange.respond(200, sessions.metrics.render(), metrics.CONTENT_TYPE)


async def _no_such_page() -> None:
    raise Refused(404, "404 page not found")
