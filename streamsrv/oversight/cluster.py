"""Putting a query to every node, by an exec in the chart's pod there."""

import json
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import msgspec
import trio

from streamsrv.client.lines import Unread
from streamsrv.client.podclient import PodClient
from streamsrv.client.podlist import as_pod, list_pods
from streamsrv.common.errors import ConfigError, NotFound, StreamError, describe
from streamsrv.common.pods import Pod
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.wire.remote.conversation import OutputHead, converse
from .query import GREETING, NOT_HERE, SessionQuery

AGENTS = "app.kubernetes.io/name=streamsrv,app.kubernetes.io/component=agent"
COMMAND_ANNOTATION = "streamsrv/sessions-command"  # a JSON list: how the pod reaches its host
GREETING_TIMEOUT = 20
_ANSWER_TIMEOUTS = {"list": 60, "kill": 60, "search": 1800}  # the others last as the user likes
_NODES_AT_ONCE = 32


@dataclass
class ClusterQuery:
    """One query to all nodes. Call `run` once. `silent` then has why each node gave no answer."""

    client: PodClient
    query: SessionQuery
    write: Callable[[bytes], Awaitable[None]]
    silent: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._slots = trio.Semaphore(_NODES_AT_ONCE)
        self._writing = trio.Lock()
        self._is_found = False

    async def run(self) -> None:
        """Raises `NotFound` if no node that has answered knows the query's id."""
        listed = map(as_pod, (await list_pods(self.client, AGENTS))["items"])
        # During an upgrade a node has two pods. The later one in this order counts.
        agents = {pod.node: pod for pod in sorted(listed, key=_is_running) if pod.node}
        if not agents:
            raise ConfigError(
                f"the namespace {self.client.namespace} has no pods of streamsrv's chart; "
                "name another with -n, or a server on this machine with --state-dir"
            )
        async with trio.open_nursery() as nursery:
            for pod in agents.values():
                nursery.start_soon(self._ask_node, pod, nursery.cancel_scope)
        if self._is_found:
            self.silent.clear()
        elif self.query.id:
            raise NotFound(f"found no session with the id {self.query.id}")

    async def _ask_node(self, pod: Pod, everyone: trio.CancelScope) -> None:
        try:
            async with self._slots:
                with trio.fail_after(GREETING_TIMEOUT) as deadline:
                    is_here = await self._exec(pod, deadline)
        except trio.TooSlowError:
            self.silent[pod.node] = "it took too long"
        except StreamError as error:
            self.silent[pod.node] = describe(error)
        else:
            if is_here and self.query.id:
                self._is_found = True
                everyone.cancel()

    async def _exec(self, pod: Pod, deadline: trio.CancelScope) -> bool:
        if not _is_running(pod):
            raise StreamError(f"its pod {pod.name} is not running")
        try:
            prefix = msgspec.json.decode(
                pod.annotations.get(COMMAND_ANNOTATION, ""), type=list[str]
            )
        except msgspec.DecodeError:
            raise StreamError(f"its pod {pod.name} is of an older chart") from None
        argv = [*prefix, json.dumps(msgspec.to_builtins(self.query)), secrets.token_hex(16)]
        unread, errors, is_greeted = Unread(), OutputHead(), False
        has_lines = self.query.action != "watch"

        async def pass_on(data: bytes | bytearray) -> None:
            nonlocal is_greeted
            unread.add(bytes(data))
            if not is_greeted and (is_greeted := unread.take_line() == GREETING):
                deadline.relative_deadline = _ANSWER_TIMEOUTS.get(self.query.action, float("inf"))
            while is_greeted and (more := unread.take_lines() if has_lines else unread.take()):
                async with self._writing:
                    await self.write(more)

        async with self.client.command(pod.name, pod.containers[0].name, argv, Stdio()) as process:
            code = await converse(process, None, pass_on, errors.add)
        if not is_greeted or code not in (0, NOT_HERE):
            raise StreamError(str(errors.failure("streamsrv", code)).removeprefix("Error: "))
        return code == 0


def _is_running(pod: Pod) -> bool:
    return not pod.deleted and pod.containers[0].state == "running"
