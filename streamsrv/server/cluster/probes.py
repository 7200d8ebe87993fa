"""Startup, readiness and liveness probes, for one run of a container."""

import signal
from collections.abc import Callable
from string import punctuation
from urllib.parse import quote

import h11
import trio

from streamsrv.certs.contexts import client_context
from streamsrv.common.errors import StreamError, describe
from streamsrv.common.pods import Container, Pod
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.server.runtime.base import Runtime
from streamsrv.server.runtime.local.manifests import expand
from streamsrv.wire.remote.kubeapi import Json
from streamsrv.wire.transport.sockets import connect
from .ownership import PodSockets

# The values of a probe's `host` that are admitted, and the addresses that each stands for
LOOPBACK_HOSTS = {"localhost": ["127.0.0.1", "::1"], "127.0.0.1": ["127.0.0.1"], "::1": ["::1"]}


class Prober:
    """Runs the probes of one run of a container, and holds their results in `started` and `ready`.

    The pod's `ContainerMonitor` owns it, calls `until_unhealthy` once, and cancels that when the
    run ends. `on_failure` gets a message for each failed probe. `on_change` is called when
    `started` or `ready` changes.
    """

    def __init__(
        self,
        runtime: Runtime,
        pod: Pod,
        container: Container,
        spec: Json,
        sockets: PodSockets,
        on_failure: Callable[[str], None],
        on_change: Callable[[], None],
    ) -> None:
        self.started = "startupProbe" not in spec
        self.ready = self.started and "readinessProbe" not in spec
        self._runtime = runtime
        self._pod = pod
        self._container = container
        self._spec = spec
        self._sockets = sockets
        self._on_failure = on_failure
        self._on_change = on_change
        self._began = trio.current_time()

    async def until_unhealthy(self) -> str:
        """Probe until the container must be killed, and return why: "startup" or "liveness"."""
        if not self.started:
            if not await self._probe_until("startup", (True, False)):
                return "startup"
            self.started, self.ready = True, "readinessProbe" not in self._spec
            self._on_change()
        async with trio.open_nursery() as nursery:
            if "readinessProbe" in self._spec:
                nursery.start_soon(self._follow_readiness)
            if "livenessProbe" not in self._spec:
                await trio.sleep_forever()
            await self._probe_until("liveness", (False,))
            nursery.cancel_scope.cancel()
        self.ready = False
        self._on_change()
        return "liveness"

    async def _follow_readiness(self) -> None:
        while True:
            self.ready = await self._probe_until("readiness", (not self.ready,))
            self._on_change()
            await trio.sleep(self._spec["readinessProbe"]["periodSeconds"])

    async def _probe_until(self, kind: str, awaited: tuple[bool, ...]) -> bool:
        """Probe until a result in `awaited` (True for success) reaches its threshold; return it."""
        probe = self._spec[f"{kind}Probe"]
        await trio.sleep_until(self._began + probe.get("initialDelaySeconds", 0))
        last, streak = None, 0
        while True:
            if failure := await self._probe_once(probe):
                self._on_failure(f"{kind.capitalize()} probe failed: {failure}")
            passed = not failure
            streak = streak + 1 if passed == last else 1
            last = passed
            needed = probe["successThreshold" if passed else "failureThreshold"]
            if passed in awaited and streak >= needed:
                return passed
            await trio.sleep(probe["periodSeconds"])

    async def _probe_once(self, probe: Json) -> str | None:
        """Run the probe once. Returns why it failed, or None if it passed."""
        try:
            return await (self._exec(probe) if "exec" in probe else self._connect(probe))
        except trio.TooSlowError:
            return f"no answer within {probe['timeoutSeconds']} s"
        except (StreamError, OSError, trio.BrokenResourceError, h11.ProtocolError) as error:
            return describe(error)

    async def _exec(self, probe: Json) -> str | None:
        # As in the kubelet, only variables with a literal value are expanded.
        variables = {entry["name"]: entry.get("value", "") for entry in self._spec.get("env", [])}
        command = [expand(word, variables) for word in probe["exec"].get("command") or [""]]
        silent = Stdio(stdout=False, stderr=False)
        with trio.fail_after(probe["timeoutSeconds"]):
            async with self._runtime.exec(self._pod, self._container, command, silent) as process:
                try:
                    code = await process.wait()
                finally:
                    process.send_signal(signal.SIGKILL)
        return f"{command[0]} exited with code {code}" if code else None

    async def _connect(self, probe: Json) -> str | None:
        target = probe.get("httpGet") or probe["tcpSocket"]
        port, ips = self._port(target["port"]), LOOPBACK_HOSTS[target.get("host", "localhost")]
        if "host" not in target and self._pod.ip not in ips:
            ips = [*ips, self._pod.ip]
        client = await self._sockets.bind_client(ips, port)  # our time, so outside the timeout
        with trio.fail_after(probe["timeoutSeconds"]):
            async with await connect(client, (client.getsockname()[0], port)) as stream:
                return await _http_get(stream, target) if "httpGet" in probe else None

    def _port(self, port: int | str) -> int:
        named = {entry.get("name"): entry["containerPort"] for entry in self._spec.get("ports", [])}
        if not isinstance(number := named.get(port, port), int):
            raise StreamError(f"the container has no port named {port}")
        return number


async def _http_get(stream: trio.abc.Stream, target: Json) -> str | None:
    """Returns why the probe failed, if it did. A redirect passes, and is not followed."""
    if target["scheme"] == "HTTPS":
        context = client_context(verify=False)  # as the kubelet does
        stream = trio.SSLStream(stream, context, https_compatible=True)
    headers = {"host": "localhost", "user-agent": "kube-probe/streamsrv", "connection": "close"}
    headers["accept"] = "*/*"
    headers |= {header["name"].lower(): header["value"] for header in target.get("httpHeaders", [])}
    http = h11.Connection(h11.CLIENT)
    request = h11.Request(
        method="GET",
        target=quote("/" + target["path"].removeprefix("/"), safe=punctuation),
        headers=[(name.encode(), value.encode()) for name, value in headers.items()],
    )
    await stream.send_all(http.send(request))
    while not isinstance(event := http.next_event(), h11.Response):
        if event is h11.NEED_DATA:
            http.receive_data(bytes(await stream.receive_some()))
    return None if 200 <= event.status_code < 400 else f"HTTP status {event.status_code}"
