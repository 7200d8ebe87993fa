"""`streamsrv serve` as a process: checking its flags, handling signals, and announcing itself."""

import gc
import logging
import os
import resource
import shlex
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, closing, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import msgspec
import trio

from streamsrv.common.errors import ConfigError, StreamError
from streamsrv.common.tasks import background
from streamsrv.common.values import join_address, split_address
from streamsrv.server.control.messages import RuntimeChoice, WorkerOptions
from streamsrv.server.observe.audit import STDOUT
from streamsrv.server.observe.logqueue import LogQueue, configure_logging
from streamsrv.server.runtime.local.logwriter import Rotation
from streamsrv.server.runtime.local.podfile import load_manifests
from streamsrv.server.runtime.local.runtime import ProcessRuntime
from streamsrv.server.runtime.toolbox import Toolbox, check_at_start
from streamsrv.server.service.resources import Server
from streamsrv.server.service.state import lock_state
from streamsrv.server.service.supervisor import Supervisor
from streamsrv.server.service.systemd import ServiceManager
from streamsrv.server.settings import Settings

logger = logging.getLogger(__name__)

_DEMO = Path(__file__).parents[1] / "server/runtime/local/demo.yaml"
_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP
_CORES_PER_WORKER, _MOST_DEFAULT_WORKERS = 8, 4
_RUNTIMES_OF_FLAG = {
    "pods": ["process"],
    "log_max_size": ["process"],
    "log_max_files": ["process"],
    "register_node": ["process"],
    "runtime_endpoint": ["cri"],
    "exec_via": ["cri"],
    "cri_listen": ["cri"],
    "cri_fallback": ["cri"],
    "runtime_root": ["oci", "cri"],
    "oci_binary": ["oci", "cri"],
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of `streamsrv serve` that are not in `Settings`."""

    given: frozenset[str]  # the names of the flags that the user set, `Settings` included
    runtime: Literal["process", "cri", "oci"]
    pods: Path | None
    log_max_size: int
    log_max_files: int
    runtime_endpoint: str
    exec_via: Literal["auto", "direct", "stream"]
    runtime_root: Path | None
    oci_binary: str | None
    toolbox: Path | None
    cluster_kubeconfig: Path | None
    register_node: bool
    bootstrap_kubeconfig: Path | None
    node_ip: str | None
    workers: int | None
    log_format: str
    log_level: str

    @property
    def rotation(self) -> Rotation:
        return Rotation(self.log_max_size, self.log_max_files)

    def local_toolbox(self) -> Toolbox | None:
        return Toolbox.load(self.toolbox) if self.toolbox else None

    @property
    def for_workers(self) -> WorkerOptions:
        runtime = RuntimeChoice(
            self.runtime,
            self.runtime_endpoint,
            self.exec_via,
            self.runtime_root,
            self.oci_binary,
            self.toolbox,
        )
        return WorkerOptions(runtime, self.log_format, self.log_level, self.cluster_kubeconfig)


def run(settings: Settings, options: Options) -> None:
    for name, runtimes in _RUNTIMES_OF_FLAG.items():
        if name in options.given and options.runtime not in runtimes:
            raise ConfigError(f"--{name.replace('_', '-')} needs --runtime {' or '.join(runtimes)}")
    for name in options.given & {"bootstrap_kubeconfig", "node_ip"}:
        if not options.register_node:
            raise ConfigError(f"--{name.replace('_', '-')} needs --register-node")
    if options.runtime == "oci" and not options.runtime_root:
        raise ConfigError("--runtime oci needs --runtime-root, such as /run/runc")
    log = configure_logging(options.log_format, options.log_level, sys.stderr.fileno())
    if options.toolbox:
        # With a relay, a bad toolbox costs only the workers, which report it.
        with suppress(ConfigError) if settings.cri_listen else nullcontext():
            check_at_start(options.toolbox)
    # A session takes up to eight descriptors. The workers inherit this limit.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with closing(ServiceManager()) as service_manager:
        trio.run(_serve, settings, options, log, service_manager)


def _default_workers() -> int:
    """Each worker costs memory even when idle, so a small node gets one."""
    return min(max(1, len(os.sched_getaffinity(0)) // _CORES_PER_WORKER), _MOST_DEFAULT_WORKERS)


async def _serve(
    settings: Settings, options: Options, log: LogQueue, service_manager: ServiceManager
) -> None:
    has_started, stop = trio.Event(), trio.Event()
    want_reload, wanted_reloads = trio.open_memory_channel[None](1)

    async def keep_reloading() -> None:
        async for _ in wanted_reloads:
            with suppress(StreamError):  # it is logged
                await supervisor.reload()

    async def handle_signals(signals: AsyncIterator[int], starting: trio.CancelScope) -> None:
        async for number in signals:
            if number == signal.SIGHUP:
                with suppress(trio.WouldBlock):
                    want_reload.send_nowait(None)
            elif not has_started.is_set():
                starting.cancel()
            elif stop.is_set():
                supervisor.grace.cancel()
            else:
                logger.info("shutting down; signal again to end the sessions now")
                service_manager.stopping()
                stop.set()

    supervisor = Supervisor(log, service_manager, options.workers or _default_workers())
    start = _prepare(supervisor, settings, options)
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # trio restores this, so a late signal is harmless
    locking = nullcontext() if settings.cri_listen else lock_state(settings.state_dir)
    with trio.open_signal_receiver(*_SIGNALS) as signals, locking as supervisor.state_lock:
        async with background() as nursery:
            nursery.start_soon(handle_signals, signals, nursery.cancel_scope)
            nursery.start_soon(service_manager.keep_watchdog_fed)
            async with start as server, background() as reloading:
                has_started.set()
                reloading.start_soon(keep_reloading)
                service_manager.ready(f"serving on {server.url}" if server else "relaying")
                if server and settings.audit_log != STDOUT:
                    _print_welcome(server, options)
                gc.freeze()  # spare later collections from walking the objects of start-up
                await stop.wait()


def _prepare(
    supervisor: Supervisor, settings: Settings, options: Options
) -> AbstractAsyncContextManager[Server | None]:
    if options.register_node:
        return _prepare_node(supervisor, settings, options)
    runtime = _make_local_runtime(settings, options) if options.runtime == "process" else None
    return supervisor.serving(settings, options.for_workers, runtime)


def _prepare_node(
    supervisor: Supervisor, settings: Settings, options: Options
) -> AbstractAsyncContextManager[Server | None]:
    from streamsrv.server.cluster.node import serving_as_node

    if "runtime" not in options.given:
        raise ConfigError(
            "--register-node lets the cluster run unisolated processes as this user; "
            "add --runtime process to agree"
        )
    if options.pods:
        raise ConfigError("--pods cannot go with --register-node; the cluster assigns the pods")
    kubeconfig = options.bootstrap_kubeconfig or options.cluster_kubeconfig
    if not kubeconfig or (options.bootstrap_kubeconfig and options.cluster_kubeconfig):
        raise ConfigError(
            "--register-node needs either --bootstrap-kubeconfig or --cluster-kubeconfig"
        )
    if not settings.client_ca:
        raise ConfigError(
            "--register-node needs --client-ca, the CA of the API server's client certificate"
        )
    if not (ip := options.node_ip):
        raise ConfigError("--register-node needs --node-ip, where the API server reaches this node")
    # An API server's admission rules apply to this node as they do to a kubelet.
    settings = replace(settings, no_builtins=not settings.builtins)
    host, port = split_address(settings.listen)
    if "listen" not in options.given:
        settings = replace(settings, listen=join_address(ip, port))
    elif host not in (ip, "0.0.0.0", "::"):
        logger.warning("listening on %s, but the API server will dial %s", host, ip)
    runtime = ProcessRuntime(
        settings.state_dir, rotation=options.rotation, toolbox=options.local_toolbox(), ip=ip
    )

    def serve(
        settings: Settings, certificate: Path | None
    ) -> AbstractAsyncContextManager[Server | None]:
        for_workers = msgspec.structs.replace(
            options.for_workers, cluster_kubeconfig=kubeconfig, node_certificate=certificate
        )
        return supervisor.serving(settings, for_workers, runtime)

    bootstrap = options.bootstrap_kubeconfig is not None
    return serving_as_node(serve, runtime, settings, ip, kubeconfig, bootstrap=bootstrap)


def _make_local_runtime(settings: Settings, options: Options) -> ProcessRuntime:
    manifests = load_manifests(options.pods or _DEMO)
    if not manifests:
        logger.warning("%s holds no pods", options.pods)
    return ProcessRuntime(
        settings.state_dir, manifests, rotation=options.rotation, toolbox=options.local_toolbox()
    )


def _print_welcome(server: Server, options: Options) -> None:
    if options.log_format == "json" or options.register_node:
        return
    kubectl = f"kubectl --kubeconfig {shlex.quote(str(server.kubeconfig.absolute()))}"
    if options.runtime == "process" and not options.pods:
        print(f"Open a shell in the demo pod:\n  {kubectl} exec -it demo -- sh", flush=True)
    else:
        print(f"List the pods:\n  {kubectl} get pods --all-namespaces", flush=True)
