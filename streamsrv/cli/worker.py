"""`streamsrv worker` and `streamsrv holder`: the children of `streamsrv serve`. Not for users."""

import gc
import os
import signal
import socket
import stat
from typing import TYPE_CHECKING, Any

import click
import trio

from streamsrv import __version__
from streamsrv.common.errors import ConfigError
from streamsrv.common.tasks import background
from streamsrv.server.control import messages
from streamsrv.server.control.runtime import RemoteRuntime
from streamsrv.server.control.socket import ControlSocket
from streamsrv.server.observe.logqueue import configure_logging
from streamsrv.server.runtime.base import Runtime
from streamsrv.server.runtime.oci.scratch import clean_up
from streamsrv.server.runtime.toolbox import Toolbox
from streamsrv.server.session.memory import pace_collections
from streamsrv.server.unix.parent import continue_when_parent_dies

if TYPE_CHECKING:
    from streamsrv.server.api.grants import Reviewer
    from streamsrv.wire.apiclient import ApiClient

_STDIN, _STDOUT, _STDERR = range(3)


@click.command(hidden=True)
@click.pass_context
def command(context: click.Context) -> None:
    """Serve connections, or hold the jobs, for the `streamsrv serve` that started this process."""
    if not stat.S_ISSOCK(os.fstat(_STDIN).st_mode):
        raise ConfigError("a worker is started by streamsrv serve, not by hand")
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: None)  # the supervisor gets these too, and decides
    continue_when_parent_dies()
    with socket.socket(fileno=os.dup(_STDIN)) as sock:
        with open(os.devnull) as null:
            os.dup2(null.fileno(), _STDIN)  # so that no child inherits the socket
        trio.run(_serve, sock, context.info_name == "holder")


async def _serve(sock: socket.socket, is_holder: bool) -> None:
    async def ignore(message: messages.Message) -> None:
        pass

    def on_ready() -> None:
        os.dup2(_STDOUT, _STDERR)
        gc.freeze()  # spare later collections from walking the objects of start-up
        pace_collections()

    control = ControlSocket(sock, "the server", ignore)
    async with background() as nursery:
        nursery.start_soon(control.run)
        hello = messages.Hello([messages.VERSION], __version__)
        config, descriptors = await control.call_for_descriptors(hello, messages.WorkerConfig)
        log = configure_logging(config.options.log_format, config.options.log_level, _STDOUT)
        if is_holder:  # each role imports only its own half of the server, to save memory
            from streamsrv.server.service.holder import JobHolder

            holder = JobHolder(control, config, log)
            ledger = holder.ledger
            await holder.run(_make_runtime(config, control, None, shows_pods=False), on_ready)
        else:
            from streamsrv.server.service.supervised import SupervisedWorker

            worker = SupervisedWorker(control, config, log)
            ledger = worker.ledger
            cluster = _make_cluster_client(config.options)
            runtime = _make_runtime(config, control, cluster, shows_pods=True)
            await worker.run(runtime, *_make_reviewers(cluster, runtime), descriptors, on_ready)
        with trio.move_on_after(1):
            await control.drain()
        if control.closed.is_set():
            ledger.audit_unreported()
            if config.scratch:
                await clean_up(config.scratch, None)


def _make_runtime(
    config: messages.WorkerConfig,
    control: ControlSocket,
    cluster: "ApiClient | None",
    *,
    shows_pods: bool,
) -> Runtime:
    choice = config.options.runtime
    if choice.kind == "process":
        return RemoteRuntime(control)
    shared: dict[str, Any] = {"scratch": config.scratch}
    shared["toolbox"] = Toolbox.load(choice.toolbox) if choice.toolbox else None
    if choice.kind == "oci":
        from streamsrv.server.runtime.oci.runtime import OciRuntime

        assert choice.root
        return OciRuntime(choice.root, choice.binary or "runc", **shared)
    arguments = choice.endpoint, choice.exec_via, choice.root, choice.binary
    if not shows_pods:
        from streamsrv.server.runtime.cri.runtime import CriRuntime

        return CriRuntime(*arguments, **shared)
    from streamsrv.server.cluster.podobjects import ClusterCriRuntime, PodSource

    fallback = PodSource(cluster, config.settings.node_name) if cluster else None
    return ClusterCriRuntime(config.settings.cri_listen, fallback, *arguments, **shared)


def _make_cluster_client(options: messages.WorkerOptions) -> "ApiClient | None":
    if not options.cluster_kubeconfig:
        return None
    from streamsrv.wire.apiclient import ApiClient

    return ApiClient.for_node(options.cluster_kubeconfig, options.node_certificate)


def _make_reviewers(
    cluster: "ApiClient | None", runtime: Runtime
) -> tuple["Reviewer | None", "Reviewer | None"]:
    """The kubelet's credentials are not for letting anyone in, so they make only the second."""
    if not (api := (lambda: cluster) if cluster else getattr(runtime, "cluster_api", None)):
        return None, None
    from streamsrv.server.cluster.reviews import ClusterReviewer

    reviewer = ClusterReviewer(api)
    return reviewer if cluster else None, reviewer
