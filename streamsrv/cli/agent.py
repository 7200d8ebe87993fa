"""`streamsrv agent`: the command of the chart's pods. Not for users."""

import json
import signal
import sys
from pathlib import Path
from typing import Any

import click
import trio

from streamsrv.common.tasks import background
from streamsrv.install.agent import Agent, HelmRelease, run_on_host, uninstall_release
from streamsrv.server.observe.logqueue import configure_logging
from streamsrv.wire.apiclient import ApiClient


@click.group("agent", hidden=True)
@click.option("--namespace", required=True)
@click.option("--release", required=True)
@click.pass_context
def command(context: click.Context, namespace: str, release: str) -> None:
    """Act for a Helm release."""
    configure_logging("text", "info", sys.stderr.fileno())
    context.obj = HelmRelease(namespace, release)


@command.command()
@click.option("--node", required=True)
@click.option("--revision", required=True)
@click.option("--install-flags", type=json.loads, required=True)
@click.option("--uninstall-flags", type=json.loads, required=True)
@click.option("--ready-file", type=click.Path(path_type=Path), required=True)
@click.option("--webhook-service", "webhook_services", multiple=True)
@click.pass_obj
def node(release: HelmRelease, /, **options: Any) -> None:
    """Keep one node as the release wants it."""

    async def run() -> None:
        agent = Agent(api=_in_cluster(), release=release, run_on_host=run_on_host, **options)
        with trio.open_signal_receiver(signal.SIGTERM) as signals:
            async with background() as nursery:
                nursery.start_soon(agent.run)
                await anext(signals)

    trio.run(run)


@command.command()
@click.pass_obj
def uninstall(release: HelmRelease) -> None:
    """Have every node of the release uninstall."""

    async def run() -> None:
        await uninstall_release(_in_cluster(), release)

    trio.run(run)


def _in_cluster() -> ApiClient:
    return ApiClient.for_node(None)
