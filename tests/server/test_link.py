"""The socket link keeps trio's contract for streams."""

import random
import socket
from functools import partial

import pytest
import trio
import trio.testing

from streamsrv.certs.authority import Authority
from streamsrv.certs.contexts import client_context, server_context
from streamsrv.common.tasks import background
from streamsrv.wire.transport.link import Outbox
from streamsrv.wire.transport.sockets import SocketLink
from streamsrv.wire.transport.spdy import SpdyConnection


async def linked(folder=None):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = SocketLink(socket.create_connection(listener.getsockname()))
        far = SocketLink(listener.accept()[0])
    if folder:
        serving = server_context(folder / "server.crt", folder / "server.key", [])
        async with trio.open_nursery() as nursery:
            nursery.start_soon(far.start_tls, serving)
            await near.start_tls(client_context((folder / "ca.crt").read_bytes()), "localhost")
    return near, far


@pytest.fixture
def certificates(tmp_path):
    Authority(tmp_path).ensure_server(["localhost"])
    return tmp_path


async def test_over_tls(certificates):
    await trio.testing.check_two_way_stream(partial(linked, certificates), None)


async def test_one_read_takes_only_so_many_tiny_records(certificates):
    near, far = await linked(certificates)
    async with near, far:
        assert all(near.send_nowait(b"x") for _ in range(1000))
        sizes = []
        while sum(sizes) < 1000:
            sizes.append(len(await far.receive_view()))
        assert max(sizes) < 300


async def test_over_tcp():
    await trio.testing.check_half_closeable_stream(linked, None)


async def test_when_the_peer_reads_nothing():
    async def pair():
        return tuple(map(SocketLink, socket.socketpair()))

    async def clogged():
        links = await pair()
        for link in links:
            while link.send_nowait(b"", bytes(65536)):
                pass
        return links

    await trio.testing.check_half_closeable_stream(pair, clogged)


async def test_borrowed_frames_of_any_size_survive_push_back(certificates):
    chance, scratch, sent, received = random.Random(0), bytearray(2**20), bytearray(), bytearray()
    near, far = await linked(certificates)
    outbox = Outbox(far)

    async def write():
        for _ in range(100):
            head, size = chance.randbytes(chance.randrange(20)), int(2 ** chance.uniform(10, 20))
            scratch[:size] = chance.randbytes(size)
            sent.extend(head + scratch[:size])
            outbox.write(head, memoryview(scratch)[:size])
            scratch[:size] = bytes(size)
            await outbox.drain()
        await far.aclose()

    async with near, background() as nursery:
        nursery.start_soon(outbox.run)
        nursery.start_soon(write)
        while data := await near.receive_some(chance.randrange(1, 40_000)):
            received += data
    assert received == sent


@pytest.mark.parametrize("has_tls", [False, True])
async def test_a_batch_that_never_fills_withholds_nothing(certificates, has_tls):
    near, far = await linked(certificates if has_tls else None)
    async with near, far:
        with trio.fail_after(30):
            for piece in b"first", b"second", b"third":
                await near.send_all(piece)
                await far.wait_for_batch()
                assert await far.receive_some() == piece
            await near.aclose()
            await far.wait_for_batch()
            assert await far.receive_some() == b""


async def test_only_a_long_flow_with_no_answer_is_read_in_batches(monkeypatch):
    near, far = await linked()
    batches, wait_for_batch = [], far.wait_for_batch
    monkeypatch.setattr(far, "wait_for_batch", lambda: batches.append(1) or wait_for_batch())
    client, server = SpdyConnection(near, client=True), SpdyConnection(far, client=False)
    server.on_stream = lambda channel: True

    async def is_batched(data):
        before, received = len(batches), bytearray()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(channel.send_all, data)
            while len(received) < len(data):
                received += await server.channels[1].receive_some()
        assert received == data
        return len(batches) > before

    async with client.running(ping=False), server.running(ping=False):
        await client.wait_accepted(channel := client.start_stream({}))
        block = random.Random(0).randbytes(6 * 2**20)
        for _ in range(3):
            assert not await is_batched(block)
            server.channels[1].write(b"an answer")
        assert await is_batched(2 * block)
        assert [await is_batched(b"x") for _ in range(3)][1:] == [False, False]
