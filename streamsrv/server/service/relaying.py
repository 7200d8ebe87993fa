"""Opening the relay on a server's resources. It is imported late, since it loads protobuf."""

import trio

from streamsrv.server.relay.proxy import Relay
from streamsrv.server.relay.urls import CheckCall, StreamingUrls
from .resources import Resources


async def start_relay(
    nursery: trio.Nursery, resources: Resources, runtime_endpoint: str, check_call: CheckCall
) -> Relay:
    settings, ledger = resources.settings, resources.ledger
    assert settings.cri_listen and resources.url_listener
    base = f"http://127.0.0.1:{resources.url_listener.getsockname()[1]}"
    urls = StreamingUrls(settings, base, resources.tokens, ledger, check_call)
    relay = Relay(runtime_endpoint, urls, ledger.metrics)
    await nursery.start(relay.run, settings.cri_listen)
    return relay
