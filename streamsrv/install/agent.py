"""The chart's pods: one on each node, which brings that node to what its Helm release wants.

The release's ConfigMap says what is wanted, and its Lease whose turn it is. An agent runs
`streamsrv install` or `uninstall` on its host, and nothing on the host depends on it afterwards.
"""

import base64
import json
import logging
import os
import subprocess
import sys
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import trio

from streamsrv.certs import kubeconfig
from streamsrv.certs.files import write_atomically
from streamsrv.common.errors import StreamError, describe
from streamsrv.common.values import join_address
from streamsrv.server.api.objects import timestamp
from streamsrv.wire.apiclient import ApiClient, unless
from .bundle import own_bundle
from .node import RELEASE_LABEL, REVISION_LABEL, ready_condition
from .paths import BYPASSED, IDENTITY_KUBECONFIG, RECORD
from .turns import NodeTurns

logger = logging.getLogger(__name__)

UNINSTALL = "uninstall"  # in place of a revision
_POLL_INTERVAL = 5
_IDENTITY_INTERVAL = 60
_HOST_ROOT = Path("/proc/1/root")
_HOST_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MAX_MESSAGE = 1024

# Runs `streamsrv` with these arguments on the host. Raises `StreamError` if that fails.
RunOnHost = Callable[[Sequence[str]], Awaitable[None]]


@dataclass(frozen=True)
class HelmRelease:
    """A Helm release. Its ConfigMap and its Lease have its name."""

    namespace: str
    name: str

    @property
    def config_map(self) -> str:
        return f"/api/v1/namespaces/{self.namespace}/configmaps/{self.name}"

    @property
    def lease(self) -> str:
        return f"/apis/coordination.k8s.io/v1/namespaces/{self.namespace}/leases/{self.name}"


@dataclass(kw_only=True)
class Agent:
    """The work of one pod. `revision` is a hash of its image and of `install_flags`."""

    api: ApiClient
    release: HelmRelease
    node: str
    revision: str
    install_flags: Sequence[str]
    uninstall_flags: Sequence[str]
    ready_file: Path
    run_on_host: RunOnHost
    webhook_services: Sequence[str] = ()
    host_root: Path = _HOST_ROOT

    def __post_init__(self) -> None:
        self._turns = NodeTurns(self.api, self.release.lease, self.node)
        self._has_turn = True  # an earlier pod may have been ended just before it gave that up
        self._failed_task = ""
        self._reported_bypass = 0.0
        self._waiting_for: list[str] = []
        self._identity_due = -float("inf")

    async def run(self) -> None:
        """If cancelled, it finishes its step: an uninstall has this pod deleted during its turn."""
        while True:
            try:
                with trio.CancelScope(shield=True):
                    await self.step()
            except StreamError as error:
                logger.warning("%s", error)
            await trio.sleep(_POLL_INTERVAL)

    async def step(self) -> None:
        await self._report_bypass()
        wanted = (await self.api.get(self.release.config_map))["data"]
        node = await self.api.get(f"/api/v1/nodes/{self.node}")
        labels = node["metadata"].get("labels", {})
        owner, task = labels.get(RELEASE_LABEL), wanted["revision"]
        is_selected = json.loads(wanted["nodeSelector"]).items() <= labels.items()
        if task not in (self.revision, UNINSTALL):
            return  # a newer pod takes over
        if task == UNINSTALL or not is_selected:
            is_done = owner != self.release.name
            command = ["uninstall", *self.uninstall_flags]
        elif owner not in (None, self.release.name):
            raise StreamError(f"this node belongs to the release {owner}")
        elif not owner and ready_condition(node).get("status") != "True":
            raise StreamError("waiting for this node to be Ready")  # a new one soon is
        else:
            is_installed = (self.host_root / RECORD.relative_to("/")).exists()
            is_done = is_installed and labels.get(REVISION_LABEL) == self.revision
            own_labels = f"{RELEASE_LABEL}={self.release.name}", f"{REVISION_LABEL}={self.revision}"
            command = ["install", *(f"--label={each}" for each in own_labels), *self.install_flags]
        if is_done or await self._change(task, command, int(wanted["nodesAtOnce"])):
            if command[0] == "install":
                await self._keep_identity_kubeconfig()
            await self._finish(task)

    async def _keep_identity_kubeconfig(self) -> None:
        """It has the Services' addresses, since a host cannot look up the cluster's names."""
        if not self.webhook_services or trio.current_time() < self._identity_due:
            return
        namespace, urls = self.release.namespace, []
        objects = f"/api/v1/namespaces/{namespace}"
        for name in self.webhook_services:
            spec = (await self.api.get(f"{objects}/services/{name}"))["spec"]
            urls.append(f"https://{join_address(spec['clusterIP'], spec['ports'][0]['port'])}")
        secret = (await self.api.get(f"{objects}/secrets/{self.release.name}-identity"))["data"]
        ca, token = (base64.b64decode(secret[name]) for name in ("ca.crt", "node.token"))
        server_name = (
            f"{self.webhook_services[0]}.{namespace}.svc"  # the replicas share a certificate
        )
        content = kubeconfig.render_for_webhook(urls, ca, token.decode(), server_name)
        path = self.host_root / IDENTITY_KUBECONFIG.relative_to("/")
        try:
            if not path.exists() or path.read_bytes() != content:
                write_atomically(path, content)
        except OSError as error:
            raise StreamError(f"cannot write {IDENTITY_KUBECONFIG}: {describe(error)}") from None
        self._identity_due = trio.current_time() + _IDENTITY_INTERVAL

    async def _change(self, task: str, command: list[str], at_once: int) -> bool:
        """A node that fails keeps its turn, which stops the others, and does not try again."""
        if self._failed_task == f"{task} {command[0]}":
            return False
        waiting_for = await self._turns.take(task, at_once)
        if waiting_for and waiting_for != self._waiting_for:
            logger.info("waiting for %s", ", ".join(waiting_for))
        self._waiting_for = waiting_for
        if waiting_for:
            return False
        self._has_turn, self._identity_due = True, -float("inf")
        try:
            await self.run_on_host(command)
        except StreamError as error:
            self._failed_task = f"{task} {command[0]}"
            logger.error(
                "the other nodes wait; to try again, delete this pod or change the release"
            )
            await self._warn("StreamsrvFailed", f"{command[0]}: {error}", datetime.now(UTC))
            return False
        return True

    async def _finish(self, task: str) -> None:
        if self._has_turn:
            await self._turns.give_up(task)
            self._has_turn = False
        self.ready_file.touch()

    async def _report_bypass(self) -> None:
        marker = self.host_root / BYPASSED.relative_to("/")
        if marker.exists() and (began := marker.stat().st_mtime) != self._reported_bypass:
            message = "streamsrv was not running, so sessions were not audited or recorded"
            await self._warn("StreamsrvBypassed", message, datetime.fromtimestamp(began, UTC))
            self._reported_bypass = began

    async def _warn(self, reason: str, message: str, when: datetime) -> None:
        """The name makes one Event of what an earlier pod has reported too."""
        event = {
            "metadata": {"name": f"{self.node[:220]}.{reason.lower()}.{int(when.timestamp()):x}"},
            "involvedObject": {"kind": "Node", "name": self.node, "uid": self.node},
            "type": "Warning",
            "reason": reason,
            "message": message[:_MAX_MESSAGE],
            "count": 1,
            "firstTimestamp": timestamp(when),
            "lastTimestamp": timestamp(when),
            "source": {"component": "streamsrv", "host": self.node},
        }
        await unless(409, self.api.create("/api/v1/namespaces/default/events", event))


async def run_on_host(arguments: Sequence[str]) -> None:
    """The host reaches this pod's bundle through /proc, so a refusal leaves no file there."""
    bundle = own_bundle().folder
    entering = [f"{bundle}/bin/busybox", "nsenter", "-t", "1", "-m", "-u", "-i", "-n", "--"]
    python = f"/proc/{os.getpid()}/root{sys.executable}"
    done = await trio.run_process(
        [*entering, python, "-I", "-m", "streamsrv", *arguments],
        stdin=subprocess.DEVNULL,
        capture_stderr=True,
        check=False,
        env={"PATH": _HOST_PATH, "HOME": "/root"},
    )
    if done.returncode:
        errors = done.stderr.decode(errors="replace").strip() or f"exit code {done.returncode}"
        logger.error("%s", errors)
        raise StreamError(errors.splitlines()[-1].removeprefix("Error: "))


async def uninstall_release(api: ApiClient, release: HelmRelease) -> None:
    """The hook of `helm uninstall`: have every agent uninstall, and wait until each has."""
    await api.patch(release.config_map, {"data": {"revision": UNINSTALL}})
    query = {"labelSelector": f"{RELEASE_LABEL}={release.name}"}
    told: list[str] = []
    while nodes := (await api.get("/api/v1/nodes", query))["items"]:
        if (names := [node["metadata"]["name"] for node in nodes]) != told:
            logger.info("waiting for %s", ", ".join(names))
            told = names
        await trio.sleep(_POLL_INTERVAL)
