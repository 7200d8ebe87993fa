"""The API server's routes, as far as pods and their streams need them. Errors are Status JSON."""

import os
from functools import partial

from .. import __version__
from ..errors import Refused
from ..pods import Container, Pod
from .access import Action
from .exchange import Exchange
from .logoptions import is_true, parse_log_options
from .podviews import PodViews, pod_not_found
from .route import UPGRADE_METHODS, Route, describe, is_running, running_container
from .streaming import Streaming, check_stdio, query_ports

PREFIXES = ("api", "apis", "version", "openapi")
_STREAMS = ("exec", "attach", "portforward")
KUBERNETES_VERSION = f"v1.34.0+streamsrv-{__version__}"  # whose contract this speaks


def _resource(name: str, kind: str, *verbs: str) -> dict[str, object]:
    return {"name": name, "singularName": "", "namespaced": True, "kind": kind, "verbs": verbs}


_DISCOVERY: dict[str, object] = {
    "/api": {"kind": "APIVersions", "versions": ["v1"], "serverAddressByClientCIDRs": []},
    "/apis": {"kind": "APIGroupList", "apiVersion": "v1", "groups": []},
    "/api/v1": {
        "kind": "APIResourceList",
        "groupVersion": "v1",
        "resources": [
            _resource("pods", "Pod", "get", "list", "watch")
            | {"singularName": "pod", "shortNames": ["po"], "categories": ["all"]},
            _resource("pods/attach", "PodAttachOptions", "create", "get"),
            _resource("pods/exec", "PodExecOptions", "create", "get"),
            _resource("pods/log", "Pod", "get"),
            _resource("pods/portforward", "PodPortForwardOptions", "create", "get"),
        ],
    },
    "/version": {
        "major": "1",
        "minor": "34",
        "gitVersion": KUBERNETES_VERSION,
        "platform": f"linux/{os.uname().machine}",
        # Generated clients insist on these.
        **dict.fromkeys(["gitCommit", "gitTreeState", "buildDate", "goVersion", "compiler"], ""),
    },
}


class ApiServerRoutes:
    def __init__(self, streaming: Streaming, node: str) -> None:
        self._streaming = streaming
        self._index = streaming.index
        self._node = node

    def route(self, exchange: Exchange) -> Route:
        match exchange.segments:
            case ["api", "v1", "pods"]:
                return self._view(exchange, "", "")
            case ["api", "v1", "namespaces", namespace, "pods"]:
                return self._view(exchange, namespace, "")
            case ["api", "v1", "namespaces", namespace, "pods", name]:
                return self._view(exchange, namespace, name)
            case ["api", "v1", "namespaces", namespace, "pods", name, "log"]:
                describe(exchange, "logs", namespace, name, exchange.parameter("container") or "")
                action = Action("get", "pods", ("log",), namespace, name)
                return Route(action, partial(self._logs, exchange))
            case ["api", "v1", "namespaces", namespace, "pods", name, verb] if verb in _STREAMS:
                describe(exchange, verb, namespace, name, exchange.parameter("container") or "")
                if verb == "exec":
                    exchange.entry.command = exchange.query.get("command", [])
                handler = self._port_forward if verb == "portforward" else self._command
                # A WebSocket upgrade is a GET, but must never pass on the right to read.
                action = Action("create", "pods", (verb,), namespace, name)
                return Route(action, partial(handler, exchange), UPGRADE_METHODS)
            case ["api", "v1", "namespaces", namespace]:
                # kubectl asks, to tell a missing pod from a missing namespace.
                found = {"kind": "Namespace", "apiVersion": "v1", "metadata": {"name": namespace}}
                action = Action("get", "namespaces", namespace=namespace, name=namespace)
                return Route(action, partial(exchange.respond_json, found))
        path = "/" + "/".join(exchange.segments)
        return Route(Action("get", path=path[:1024]), partial(_discover, exchange, path))

    def _view(self, exchange: Exchange, namespace: str, name: str) -> Route:
        verb = "watch" if is_true(exchange.parameter("watch")) else "get" if name else "list"
        describe(exchange, verb, namespace, name)
        views = PodViews(exchange, self._index, self._node)
        handler = {"get": views.get, "list": views.list, "watch": views.watch}[verb]
        return Route(Action(verb, "pods", namespace=namespace, name=name), handler)

    async def _command(self, exchange: Exchange) -> None:
        flags = ("stdin", "stdout", "stderr", "tty")
        entry = exchange.entry
        pod = await self._index.find(
            entry.namespace, entry.pod, lambda pod: is_running(_chosen(pod, entry.container))
        )
        pod, container = _resolve(exchange, pod)
        stdio = check_stdio(**{flag: is_true(exchange.parameter(flag)) for flag in flags})
        container = running_container(pod, container.name, entry.verb)
        if entry.verb == "attach":
            await self._streaming.attach(exchange, pod, container, stdio)
        else:
            await self._streaming.exec(exchange, pod, container, entry.command, stdio)

    async def _port_forward(self, exchange: Exchange) -> None:
        ports, entry = query_ports(exchange, "ports"), exchange.entry
        if not (pod := await self._index.find(entry.namespace, entry.pod, bool)):
            raise pod_not_found(entry.pod)
        await self._streaming.port_forward(exchange, pod, ports)

    async def _logs(self, exchange: Exchange) -> None:
        entry = exchange.entry
        options = parse_log_options(exchange, entry.pod)
        await self._index.refresh()
        pod, container = _resolve(exchange, self._index.get(entry.namespace, entry.pod))
        await self._streaming.logs(exchange, pod, container, options)


def _chosen(pod: Pod, name: str) -> Container | None:
    main = [container for container in pod.containers if not container.init]
    return main[0] if not name and len(main) == 1 else pod.container(name)


def _resolve(exchange: Exchange, pod: Pod | None) -> tuple[Pod, Container]:
    entry = exchange.entry
    if not pod:
        raise pod_not_found(entry.pod)
    if container := _chosen(pod, entry.container):
        entry.container = container.name
        return pod, container
    if entry.container:
        raise Refused(400, f"container {entry.container} is not valid for pod {pod.name}")
    names = " ".join(container.name for container in pod.containers if not container.init)
    raise Refused(
        400, f"a container name must be specified for pod {pod.name}, choose one of: [{names}]"
    )


async def _discover(exchange: Exchange, path: str) -> None:
    if path not in _DISCOVERY:
        raise Refused(404, "the server could not find the requested resource")
    await exchange.respond_json(_DISCOVERY[path])
