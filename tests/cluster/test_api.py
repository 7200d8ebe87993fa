"""`ApiClient` against a loopback server that sends what each test tells it to."""

import json
import os
import socket
import ssl
from contextlib import suppress
from dataclasses import replace
from functools import partial

import h11
import pytest
import trio

from streamsrv import __version__
from streamsrv.common.errors import Refused, Unavailable
from streamsrv.wire.apiclient import NODE_TIMEOUT, ApiClient
from streamsrv.wire.remote import kubeapi
from streamsrv.wire.remote.http import Endpoint
from .support import closed_port, until

STREAM = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
ADDED = b'{"type": "ADDED", "object": {"metadata": {"name": "a"}}}\n'


def response(body=b"{}", status=b"200 OK"):
    return b"HTTP/1.1 %s\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body)


def chunks(*parts):
    return b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in parts)


class ScriptedServer:
    """Records each request and sends `reply`. Then it closes, unless `stays_open` is set."""

    def __init__(self):
        self.reply, self.stays_open, self.requests = response(), False, []

    async def handle(self, stream):
        parser, parts = h11.Connection(h11.SERVER), []
        with suppress(trio.BrokenResourceError):
            while not isinstance(event := parser.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    if not (data := await stream.receive_some()):
                        return
                    parser.receive_data(data)
                else:
                    parts.append(event)
            self.client_address = stream.socket.getpeername()
            self.requests.append((parts[0], b"".join(part.data for part in parts[1:])))
            await stream.send_all(self.reply)
            if self.stays_open:
                await stream.receive_some()

    def last_header(self, name):
        return dict(self.requests[-1][0].headers)[name].decode()


@pytest.fixture
async def server(nursery):
    server = ScriptedServer()
    [listener] = await nursery.start(partial(trio.serve_tcp, server.handle, 0, host="127.0.0.1"))
    server.endpoint = Endpoint(f"http://127.0.0.1:{listener.socket.getsockname()[1]}/prefix/")
    server.client = node_client(lambda: server.endpoint)
    return server


def node_client(load):
    client = ApiClient(load, timeout=NODE_TIMEOUT, retries=0)
    client._credentials.refresh()
    return client


def get(client):
    return client.get("/pods")


def watch(client, handle=lambda *_: None):
    return client.watch("/pods", {}, 300, handle)


async def test_each_call_is_sent_as_an_api_server_expects_it(server):
    client, body = server.client, {"name": "é"}
    await client.get("/pods", {"fieldSelector": "a=b"})
    assert server.last_header(b"user-agent") == f"streamsrv/{__version__}"
    for call, kind in (client.create, "json"), (client.patch, "strategic-merge-patch+json"):
        assert await call("/pods", body) == {}
        assert server.last_header(b"content-type") == f"application/{kind}"
    await client.delete("/pods", body)
    await watch(client)
    assert [(r.method, r.target, sent and json.loads(sent)) for r, sent in server.requests] == [
        (b"GET", b"/prefix/pods?fieldSelector=a%3Db", b""),
        (b"POST", b"/prefix/pods", body),
        (b"PATCH", b"/prefix/pods", body),
        (b"DELETE", b"/prefix/pods", body),
        (b"GET", b"/prefix/pods?watch=true&timeoutSeconds=300", b""),
    ]


def write_kubeconfig(path, url, **cluster):
    config = {
        "clusters": [{"name": "c", "cluster": {"server": url} | cluster}],
        "contexts": [{"name": "x", "context": {"cluster": "c"}}],
        "current-context": "x",
    }
    path.write_text(json.dumps(config))
    return path


async def test_a_node_uses_no_proxy(server, tmp_path):
    with closed_port() as url:
        path = write_kubeconfig(tmp_path / "config", server.endpoint.url, **{"proxy-url": url})
        assert await get(ApiClient.for_node(path)) == {}


@pytest.mark.parametrize(
    ("reply", "status", "message"),
    [
        (response(b'{"message": "not you"}', b"403 Forbidden"), 403, "not you"),
        (response(b"<html>", b"502 Bad Gateway"), 502, "the server answered 502 Bad Gateway"),
        (response(b"", b"302 Found"), 302, "the server answered 302 Found"),
        (response(b'{"type": "ERROR", "object": {"code": 410, "message": "old"}}\n'), 410, "old"),
        (response(b'{"type": "ERROR", "object": {"message": "no code"}}'), 500, "no code"),
    ],
)
async def test_an_error_from_the_server_is_a_refusal(server, reply, status, message):
    server.reply = reply
    with pytest.raises(Refused) as refusal:
        await watch(server.client)
    assert (refusal.value.status, str(refusal.value)) == (status, message)


@pytest.mark.parametrize("call", [get, watch])
@pytest.mark.parametrize(
    "reply",
    [
        pytest.param(b"", id="nothing"),
        pytest.param(b"SSH-2.0\r\n\r\n", id="not HTTP"),
        pytest.param(response(b"<html>\n"), id="not JSON"),
        pytest.param(response(b"[]\n"), id="not an object"),
        pytest.param(STREAM + chunks(ADDED), id="cut short"),
        pytest.param(response(ADDED[:20]), id="half an event"),
        pytest.param(response(b"{%s}\n" % (b" " * 1000)), id="too long"),
    ],
)
async def test_an_unusable_answer_means_unavailable(server, monkeypatch, call, reply):
    monkeypatch.setattr(kubeapi, "MAX_OBJECT", 1000)
    server.reply = reply
    with pytest.raises(Unavailable):
        await call(server.client)


async def test_a_token_that_http_forbids_is_not_quoted(server):
    endpoint = replace(server.endpoint, headers=[("Authorization", "Bearer sec\nret")])
    with pytest.raises(Unavailable, match=r"characters that HTTP forbids$"):
        await get(node_client(lambda: endpoint))


async def test_the_size_limit_of_a_watch_is_for_each_event(server, monkeypatch):
    monkeypatch.setattr(kubeapi, "MAX_OBJECT", 1000)
    server.reply, seen = STREAM + chunks(*[ADDED[:9], ADDED[9:] + ADDED] * 50, b""), []
    await watch(server.client, lambda *event: seen.append(event))
    assert seen == [("ADDED", {"metadata": {"name": "a"}})] * 100


@pytest.mark.parametrize(
    ("call", "reply", "seconds"),
    [(get, b"", 10), (get, STREAM, 10), (watch, b"", 10), (watch, STREAM, 310)],
)
async def test_a_silent_server_is_given_up_on(server, mock_clock, nursery, call, reply, seconds):
    async def let_time_pass():
        while not server.requests:
            await trio.lowlevel.checkpoint()
        mock_clock.autojump_threshold = 0

    server.reply, server.stays_open = reply, True
    nursery.start_soon(let_time_pass)
    with pytest.raises(Unavailable, match="did not answer"):
        await call(server.client)
    assert trio.current_time() == seconds


async def test_a_watch_has_ten_seconds_to_connect(autojump_clock):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        url = f"https://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(Unavailable):
            await watch(node_client(lambda: Endpoint(url, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))))
    assert trio.current_time() == 10


async def test_a_quiet_watch_has_tcp_keepalive(server, nursery):
    server.reply, server.stays_open = STREAM, True
    nursery.start_soon(watch, server.client)
    await until(lambda: server.requests)
    options = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE)]
    for name in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT):
        options.append((socket.IPPROTO_TCP, name))
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, 0) as copy:
            if copy.getsockname() == server.client_address:
                found += [copy.getsockopt(*option) for option in options]
    assert found == [1, 30, 5, 3]


async def test_a_node_reads_its_kubeconfig_again_when_that_changes(server, tmp_path, caplog):
    client = ApiClient.for_node(write_kubeconfig(path := tmp_path / "config", server.endpoint.url))
    write_kubeconfig(path, f"{server.endpoint.url}new")
    await get(client)
    path.unlink()
    await get(client)
    assert [request.target for request, _ in server.requests] == [b"/prefix/new/pods"] * 2
    assert "keeping the old credentials for the cluster: cannot read the kubeconfig" in caplog.text


async def test_credentials_are_read_again_after_a_401(server):
    tokens = iter(["first", "second"])
    client = node_client(lambda: replace(server.endpoint, headers=[("Token", next(tokens))]))
    server.reply = response(status=b"401 Unauthorized")
    for token in "first", "second":
        with pytest.raises(Refused):
            await get(client)
        assert server.last_header(b"token") == token
