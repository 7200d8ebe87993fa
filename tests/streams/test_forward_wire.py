"""The three forms of port-forward in both dialects, frame by frame."""

import socket

import pytest

from . import spdy
from .targets import DIRECT, MAIN, ONCE, on
from .tcp import accept, receive
from .wire import DIALECTS, V4, V5, WebSocket, forward_path

PORT_FORWARD, TUNNEL = "portforward.k8s.io", "SPDY/3.1+portforward.k8s.io"
FAMILIES = [socket.AF_INET, socket.AF_INET6]


def listen(target, family=socket.AF_INET):
    listener = target.pod_socket(family)
    listener.listen()
    return listener, listener.getsockname()[1]


def start_spdy(target, over="spdy", dialect="kubelet"):
    if over == "spdy":
        link = spdy.upgrade(target, forward_path(dialect), PORT_FORWARD)
        assert link.headers[spdy.VERSION] == PORT_FORWARD
    else:
        link = WebSocket(target, forward_path(dialect), TUNNEL, over=over)
        assert link.protocol == TUNNEL
    return spdy.Spdy(link)


def open_pair(client, **headers):
    error = client.open("error", **headers)
    client.write(error, fin=True)
    return error, client.open("data", **headers)


@on(DIRECT - {"stream", "runsc"}, ONCE)
@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("over", ["spdy", "http1", "http2"])
def test_either_side_may_half_close_first(target, over, dialect):
    client = start_spdy(target, over, dialect)
    listener, port = listen(target)
    error, data = open_pair(client, port=port, requestid=0)
    client.write(data, b"ask", fin=True)
    with accept(target, listener) as pod:
        assert receive(pod) == b"ask"
        pod.sendall(b"answer")
    assert (client.read_to_end(data), client.read_to_end(error)) == (b"answer", b"")

    listener, port = listen(target, socket.AF_INET6)
    error, data = open_pair(client, port=port, requestid=1)
    pod = accept(target, listener)
    pod.sendall(b"greeting")
    pod.shutdown(socket.SHUT_WR)
    assert (client.read_to_end(data), client.read_to_end(error)) == (b"greeting", b"")
    client.write(data, b"reply", fin=True)
    assert receive(pod) == b"reply"


def test_old_clients_send_no_version_and_no_request_id(target):
    link = spdy.upgrade(target, forward_path("kubelet"))
    assert (link.status, link.headers[spdy.VERSION]) == (101, None)
    client, (listener, port) = spdy.Spdy(link), listen(target)
    client.write(open_pair(client, port=port)[1], b"hi", fin=True)
    assert receive(accept(target, listener)) == b"hi"


def test_a_reset_reaches_the_socket_in_the_pod(target):
    client, (listener, port) = start_spdy(target), listen(target)
    error, data = open_pair(client, port=port, requestid=0)
    pod = accept(target, listener)
    client.write(data, b"last words")
    client.reset(data)
    assert receive(pod, 10) == b"last words"
    with pytest.raises(ConnectionResetError):
        receive(pod)
    assert client.read_to_end(error) == b""


def test_bad_streams_are_refused_alone(target):
    target.configure("--stream-creation-timeout=2s")
    client, (listener, port) = start_spdy(target), listen(target)
    refused = [client.open("data", port=text) for text in ("", "0", "65536", "http")]
    assert client.was_reset == {*refused, client.open("other", port=port)}

    lonely = client.open("error", port=port, requestid=1)
    assert client.read_to_end(lonely).endswith(b"timed out waiting for streams")

    error, data = open_pair(client, port=port, requestid=2)
    client.open("data", port=port, requestid=2)
    client.wait(lambda: client.data[error])
    assert client.data[error].endswith(b"request 2: data stream already assigned")
    client.write(data, b"hi", fin=True)
    assert receive(accept(target, listener)) == b"hi"


@on(MAIN, ONCE)
@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("over", ["http1", "http2"])
@pytest.mark.parametrize("protocol", ["", V4, "v4.base64.channel.k8s.io"])
def test_channels(target, protocol, over, dialect):
    listeners, ports = zip(*(listen(target, family) for family in FAMILIES), strict=True)
    offers = [V5, protocol] if protocol else []
    client = WebSocket(target, forward_path(dialect, *ports), *offers, over=over)
    assert client.protocol == (protocol or None)
    for channel in range(4):
        assert client.read() == (channel, ports[channel // 2].to_bytes(2, "little"))
    for channel, listener in zip((0, 2), listeners, strict=True):
        client.write(channel, b"ask")
        with accept(target, listener) as pod:
            assert receive(pod, 3) == b"ask"
            pod.sendall(b"answer")
        assert client.read_until(channel, b"answer") == b"answer"
    assert client.read_to_end() == {}


@on(MAIN, ONCE)
def test_a_refused_channel_says_so_and_leaves_the_others(target):
    closed, (listener, port) = target.pod_socket().getsockname()[1], listen(target)
    client = WebSocket(target, forward_path("kubelet", f"{closed},{port}"), V4)
    assert [client.read()[0] for _ in range(4)] == [0, 1, 2, 3]
    assert client.read_until(1, b"refused").startswith(b"error forwarding port %d" % closed)
    client.write(2, b"last words")
    client.send_close_frame()
    assert receive(accept(target, listener)) == b"last words"


@on(MAIN, ONCE)
def test_a_stalled_channel_is_given_up_for_the_others(target):
    (_, deaf), (listener, port) = listen(target), listen(target)
    client = WebSocket(target, forward_path("apiserver", deaf, port), V4)
    assert [client.read()[0] for _ in range(4)] == [0, 1, 2, 3]
    for _ in range(32):
        client.write(0, bytes(2**20))
    client.write(2, b"hi")
    assert receive(accept(target, listener), 2) == b"hi"
    assert b"held up" in client.read_until(1, b"others")
