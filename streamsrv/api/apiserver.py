"""The API server's routes, as far as pods and their streams need them. Errors are Status JSON."""

import os
from dataclasses import dataclass
from functools import partial

from .. import __version__
from ..errors import Refused
from ..pods import Container, Pod
from .access import Action
from .exchange import Exchange
from .index import PodIndex
from .logoptions import is_true, parse_log_options
from .podviews import PodViews, pod_not_found
from .route import UPGRADE_METHODS, Route, describe_target, is_running, running_container
from .streaming import Streaming, check_stdio, query_ports

PREFIXES = ("api", "apis", "version", "openapi")
_STREAMS = ("exec", "attach", "portforward")
KUBERNETES_VERSION = f"v1.34.0+streamsrv-{__version__}"  # the release whose API this imitates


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
        # Generated clients, such as the Python one, require these fields.
        **dict.fromkeys(["gitCommit", "gitTreeState", "buildDate", "goVersion", "compiler"], ""),
    },
}


@dataclass(frozen=True)
class ApiServerRoutes:
    """Maps an exchange in the API server's dialect to its `Route`. The `App` owns it."""

    streaming: Streaming
    index: PodIndex
    node: str

    def route(self, exchange: Exchange) -> Route:
        match exchange.segments:
            case ["api", "v1", "pods"]:
                return self._view(exchange, "", "")
            case ["api", "v1", "namespaces", namespace, "pods"]:
                return self._view(exchange, namespace, "")
            case ["api", "v1", "namespaces", namespace, "pods", name]:
                return self._view(exchange, namespace, name)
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
            case ["api", "v1", "namespaces", namespace]:
                # kubectl gets the namespace to tell a missing pod from a missing namespace.
                found = {"kind": "Namespace", "apiVersion": "v1", "metadata": {"name": namespace}}
                action = Action("get", "namespaces", namespace=namespace, name=namespace)
                return Route(action, partial(exchange.respond_json, found))
        path = "/" + "/".join(exchange.segments)
        return Route(Action("get", path=path[:1024]), partial(_discover, exchange, path))

    def _view(self, exchange: Exchange, namespace: str, name: str) -> Route:
        verb = "watch" if is_true(exchange.parameter("watch")) else "get" if name else "list"
        describe_target(exchange, verb, namespace, name)
        views = PodViews(exchange, self.index, self.node)
        handler = {"get": views.get, "list": views.list, "watch": views.watch}[verb]
        return Route(Action(verb, "pods", namespace=namespace, name=name), handler)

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


def _chosen(pod: Pod, name: str) -> Container | None:
    """The named container. With no name, the only ordinary container, if there is just one."""
    main = [container for container in pod.containers if not container.init]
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
    names = " ".join(container.name for container in pod.containers if not container.init)
    raise Refused(
        400, f"a container name must be specified for pod {pod.name}, choose one of: [{names}]"
    )


async def _discover(exchange: Exchange, path: str) -> None:
    if path not in _DISCOVERY:
        raise Refused(404, "the server could not find the requested resource")
    await exchange.respond_json(_DISCOVERY[path])
