"""The likely causes of the failures that a wrongly configured proxy brings about."""

import re

UPGRADE_LOST = (
    "a proxy does not pass on the Upgrade and Connection headers; nginx needs proxy_http_version "
    "1.1, proxy_set_header Upgrade $http_upgrade, and the same for Connection"
)
IDLE_TIMEOUT = (
    "a proxy's idle timeout is too short; raise proxy_read_timeout in nginx, or timeout tunnel, "
    "timeout client and timeout server in HAProxy"
)
BUFFERING = "a proxy buffers the response; nginx needs proxy_buffering off"

# What the API server, the kubelet and the runtimes say to a request that asks for no upgrade
_NO_UPGRADE = re.compile("upgrade request required|missing upgrade headers", re.IGNORECASE)


def is_upgrade_lost(refusal: str) -> bool:
    return bool(_NO_UPGRADE.search(refusal))
