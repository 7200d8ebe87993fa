"""Falling back to WebSocket, trying again and following redirects, with no command run twice."""

import base64
import re
import socket
import ssl
from functools import partial

import pytest
import trio

from streamsrv import Client, NoExitCode, Refused, StreamError, sync
from streamsrv.client import podclient
from tests.conform.proxies import proxy
from tests.support.tools import LAB
from .gateway import SILENCE, listen, read_head, splice

ECHO = ("sleeper", ["echo", "hi"])
SPDY, WEBSOCKET = "SPDY/3.1", "websocket"
ONLY_WEBSOCKET = {
    "nginx": ("Upgrade $http_upgrade;", "Upgrade $only_websocket;"),
    "haproxy": (
        "  server node",
        "  http-request deny if {{ hdr(upgrade) -m found }} !{{ hdr(upgrade) -i websocket }}\n"
        "  server node",
    ),
}
NGINX_MAP = (
    "  server {{",
    "  map $http_upgrade $only_websocket {{ websocket websocket; }}\n  server {{",
)


def answer(status, *headers):
    return "\r\n".join([f"HTTP/1.1 {status} No", *headers, "Content-Length: 0", "", ""]).encode()


def counting(path):
    return "sleeper", ["sh", "-c", 'echo ran >> "$0"; exit 4', str(path)]


def refusing_spdy(how):
    return lambda head: "Upgrade: SPDY" in head and how


@pytest.mark.parametrize(
    "how", [400, 403, 404, 502, 503, b"", SILENCE], ids=lambda how: str(how)[:7]
)
async def test_spdy_falls_back_to_websocket_which_is_remembered(
    gateway, tmp_path, monkeypatch, how
):
    monkeypatch.setattr(podclient, "SPDY_PATIENCE", 0.5 if how is SILENCE else 60)
    gateway.refuse = lambda head: how if "Upgrade: SPDY" in head else None
    client = Client(gateway.kubeconfig())
    for _ in range(2):
        assert (await client.run(*counting(tmp_path / "runs"))).exit_code == 4
    assert gateway.upgrades == [SPDY, WEBSOCKET, WEBSOCKET]
    assert (tmp_path / "runs").read_text() == "ran\n" * 2


@pytest.mark.parametrize(
    "edit",
    [
        partial(re.sub, rb"(?s).+", answer(504)),
        partial(re.sub, rb"(?i)X-Stream-Protocol-Version", b"Stripped"),
    ],
    ids=["504", "no protocol"],
)
async def test_spdy_that_has_reached_the_server_has_started_nothing(gateway, tmp_path, edit):
    gateway.edit_answer = lambda head: edit(head) if b"SPDY" in head else head
    assert (await Client(gateway.kubeconfig()).run(*counting(tmp_path / "runs"))).exit_code == 4
    assert gateway.upgrades == [SPDY, WEBSOCKET]
    assert (tmp_path / "runs").read_text() == "ran\n"


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (rb"(?s).+", answer(504)),
        (rb"(?s).+", answer(503, "Retry-After: 0")),
        (rb"v5\.channel", b"v9.channel"),
        (rb"Sec-WebSocket-Protocol", b"Stripped"),
    ],
)
async def test_a_command_that_may_have_started_is_not_tried_again(gateway, pattern, replacement):
    gateway.refuse, client = refusing_spdy(400), Client(gateway.kubeconfig())
    await client.run(*ECHO)
    gateway.heads.clear()
    gateway.refuse = lambda head: None
    gateway.edit_answer = partial(re.sub, pattern, replacement)
    with pytest.raises(NoExitCode if b"HTTP" in replacement else StreamError):
        await client.run(*ECHO)
    assert gateway.upgrades == [WEBSOCKET]


@pytest.mark.lab
@pytest.mark.parametrize("name", ONLY_WEBSOCKET)
def test_behind_a_real_proxy_that_carries_only_websocket(name, tmp_path):
    changes = [ONLY_WEBSOCKET[name], *[NGINX_MAP] * (name == "nginx")]
    with proxy(name, LAB / "admin.kubeconfig", tmp_path / "proxy", *changes) as kubeconfig:
        with pytest.raises(Refused):
            sync.Client(kubeconfig, transport="spdy").run(*ECHO)
        client = sync.Client(kubeconfig)
        runs = client.run("sleeper", ["mktemp"]).stdout.decode().strip()
        assert sync.Client(kubeconfig).run(*counting(runs)).exit_code == 4
        assert client.read_file("sleeper", runs) == b"ran\n"
        with (
            sync.Client(kubeconfig).forward("web", 8080) as port,
            socket.create_connection(("127.0.0.1", port), 30) as sock,
        ):
            sock.sendall(b"GET /none HTTP/1.0\r\n\r\n")
            assert sock.recv(5) == b"HTTP/"


@pytest.mark.parametrize("transport", ["spdy", "websocket"])
async def test_a_busy_server_is_asked_again(gateway, tmp_path, transport):
    busy = [answer(429, "Retry-After: 0"), None] * 2
    busy[:0] = b"", answer(503, "Retry-After: 0")  # these two answer the request for the pod
    gateway.refuse = lambda head: busy.pop(0)
    client = Client(gateway.kubeconfig(), transport=transport)
    assert (await client.run(*counting(tmp_path / "runs"))).exit_code == 4
    assert (busy, (tmp_path / "runs").read_text()) == ([], "ran\n")


@pytest.mark.parametrize(("headers", "requests"), [(["Retry-After: 0"], 11), ([], 1)])
async def test_trying_again_has_an_end(gateway, headers, requests):
    gateway.refuse = lambda head: answer(429, *headers)
    with pytest.raises(Refused, match="429"):
        await Client(gateway.kubeconfig()).run(*ECHO, container="main")
    assert len(gateway.heads) == requests


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_a_redirect_is_followed_and_only_the_same_server_gets_the_token(gateway, host):
    there = f"Location: https://{host}:{gateway.port}/api/v1/pods?moved"
    gateway.refuse = lambda head: "moved" not in head and answer(307, there)
    assert await Client(gateway.kubeconfig(token="secret")).pods()
    assert ["secret" in head for head in gateway.heads] == [True, host == "127.0.0.1"]


async def test_a_redirect_never_leaves_tls_and_has_an_end(gateway):
    for location, why in ("http://127.0.0.1:1/", "302"), ("/again", "redirected 10 times"):
        gateway.refuse = lambda head, to=location: answer(302, f"Location: {to}")
        with pytest.raises(StreamError, match=why):
            await Client(gateway.kubeconfig()).pods()


@pytest.mark.parametrize("transport", ["spdy", "websocket", "h2"])
async def test_an_https_proxy(server, gateway, nursery, tmp_path, transport):
    async def tunnel(stream):
        client = trio.SSLStream(stream, tls, server_side=True, https_compatible=True)
        heads.append(await read_head(client))
        await client.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
        async with await trio.open_tcp_stream("127.0.0.1", server.port) as onward:
            await splice(client, onward)

    heads, tls = [], ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(server.state / "server.crt", server.state / "server.key")
    url = f"https://me:pass@127.0.0.1:{await listen(nursery, tunnel)}"
    text = server.kubeconfig.read_text().replace(
        "    server:", f"    proxy-url: {url}\n    server:"
    )
    (tmp_path / "config").write_text(text)
    client, data = Client(tmp_path / "config", transport=transport), bytes(range(256)) * 8000
    assert (await client.run("sleeper", ["cat"], stdin=data)).stdout == data
    assert heads and all(base64.b64encode(b"me:pass") in head for head in heads)
