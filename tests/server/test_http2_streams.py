"""The buffers of HTTP/2 streams that are used as links, such as tunnels."""

import socket
from contextlib import asynccontextmanager

import pytest
import trio
import trio.testing

from streamsrv.common import limits
from streamsrv.common.tasks import background
from streamsrv.wire.transport.budget import MIN_READ, Budget
from streamsrv.wire.transport.http2 import Http2Connection
from streamsrv.wire.transport.sockets import SocketLink

REQUEST = [(b":method", b"POST"), (b":scheme", b"http"), (b":authority", b"a"), (b":path", b"/")]


@asynccontextmanager
async def streams(count, budget):
    """Pairs of a client's stream and the server's."""
    near, far = map(SocketLink, socket.socketpair())
    far.budget, accepted = budget, []
    client, server = Http2Connection(near, client=True), Http2Connection(far, client=False)
    server.on_request = accepted.append
    async with client.running(), server.running():
        opened = [client.request(REQUEST) for _ in range(count)]
        await trio.testing.wait_all_tasks_blocked()
        yield list(zip(opened, accepted, strict=True))


async def test_input_that_nobody_takes_stays_near_the_budget():
    budget = Budget(8 * limits.MiB)
    async with streams(100, budget) as pairs, background() as nursery:
        for sender, receiver in pairs:
            nursery.start_soon(sender.send_all, bytes(limits.MiB))
            for _ in range(3):  # a command that reads a little, and then no more
                await receiver.receive_some()
            await trio.testing.wait_all_tasks_blocked()
        assert 4 * limits.MiB < budget.used < budget.limit
        nursery.cancel_scope.cancel()
        for _, receiver in pairs:
            receiver.reset()
    assert budget.used == 0


async def test_input_still_flows_when_the_budget_is_spent():
    async with streams(1, Budget(0)) as [(sender, receiver)], background() as nursery:
        nursery.start_soon(sender.send_all, bytes(limits.MiB))
        received = 0
        while received < limits.MiB:
            received += len(await receiver.receive_some())


async def test_a_stream_has_no_room_until_its_peer_reads():
    async with streams(1, Budget(limits.MiB)) as [(receiver, sender)]:
        sender.send_headers([(b":status", b"200")])
        await sender.send_all(bytes(limits.HTTP2_WINDOW))
        await trio.testing.wait_all_tasks_blocked()
        assert sender.send_room(MIN_READ) == 0
        await receiver.receive_some()
        await sender.wait_send_all_might_not_block()
        assert sender.send_room(MIN_READ) == MIN_READ


@pytest.mark.parametrize(("limit", "grows"), [(64 * limits.MiB, True), (4 * limits.MiB, False)])
async def test_the_window_of_a_consumer_that_keeps_up_grows_within_the_budget(limit, grows):
    budget, total = Budget(limit), 8 * limits.MiB
    async with streams(1, budget) as [(sender, receiver)], background() as nursery:
        nursery.start_soon(sender.send_all, bytes(total))
        while total:
            total -= len(await receiver.receive_some())
        await trio.testing.wait_all_tasks_blocked()
        window = sender._window()
        assert (window > 4 * limits.MiB) == grows
        assert window <= max(budget.used, limits.HTTP2_WINDOW)
        receiver.reset()
    assert budget.used == 0
