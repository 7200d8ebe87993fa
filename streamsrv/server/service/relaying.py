"""Opening the relay on a server's resources. It is imported late, since it loads protobuf."""

from collections.abc import Awaitable, Callable

import trio

from streamsrv.server.identity.sighting import Sighting
from streamsrv.server.relay.proxy import Relay
from streamsrv.server.relay.urls import StreamingUrls
from streamsrv.server.request import StreamingCall
from .resources import Resources


async def start_relay(
    nursery: trio.Nursery,
    resources: Resources,
    runtime_endpoint: str,
    check_call: Callable[[StreamingCall], Awaitable[Sighting]],
) -> Relay:
    async def check(call: StreamingCall) -> None:
        sighting = await check_call(call)
        if resources.identities:
            resources.identities.expect(sighting)

    settings, ledger = resources.settings, resources.ledger
    assert settings.cri_listen and resources.url_listener
    base = f"http://127.0.0.1:{resources.url_listener.getsockname()[1]}"
    urls = StreamingUrls(settings, base, resources.issuer.urls, ledger, check)
    relay = Relay(runtime_endpoint, urls, ledger.metrics)
    await nursery.start(relay.run, settings.cri_listen)
    return relay
