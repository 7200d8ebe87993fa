"""`streamsrv webhook`"""

import signal
import sys
from functools import partial
from pathlib import Path

import click
import trio

from streamsrv.common.tasks import background, first_error
from streamsrv.common.values import default_state_dir
from .params import FOLDER


@click.command(
    "webhook",
    epilog="""\b
Example:
  streamsrv webhook --listen 192.0.2.7:10351 --state-dir /var/lib/streamsrv-webhook
  kubectl apply -f /var/lib/streamsrv-webhook/webhook.yaml""",
)
@click.option(
    "--listen",
    default="127.0.0.1:10351",
    show_default=True,
    metavar="HOST:PORT",
    help="The address to listen on.",
)
@click.option(
    "--advertise",
    metavar="HOST:PORT",
    help="Where API servers and nodes reach it. Default: --listen.",
)
@click.option(
    "--state-dir",
    type=FOLDER,
    default=lambda: default_state_dir().with_name("streamsrv-webhook"),
    show_default="~/.local/state/streamsrv-webhook",
    help="The folder for its keys, webhook.yaml and identity.kubeconfig.",
)
@click.option("--replica", is_flag=True, hidden=True)  # the folder is the chart's Secret
def command(listen: str, advertise: str | None, state_dir: Path, replica: bool) -> None:
    """Take note of who asks for each exec, attach and port-forward, for nodes to look up."""
    from streamsrv.server.observe.logqueue import configure_logging
    from streamsrv.server.webhook.running import run_replica, run_webhook

    async def run() -> None:
        serve = run_replica if replica else partial(run_webhook, advertised=advertise)
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals, first_error():
            async with background() as nursery:
                nursery.start_soon(serve, listen, state_dir)
                await anext(signals)

    configure_logging("text", "info", sys.stderr.fileno())
    trio.run(run)
