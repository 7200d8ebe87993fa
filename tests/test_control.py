"""The socket between the supervisor and a worker, also when they run different releases."""

import os
import resource
import socket
from contextlib import asynccontextmanager

import pytest
import trio
import trio.testing

from streamsrv import NotFound, Refused, StreamError, Unavailable
from streamsrv.common.tasks import background
from streamsrv.server.control import messages
from streamsrv.server.control.socket import CALL_TIMEOUT, ControlSocket, WithDescriptors
from streamsrv.server.request import Request


@asynccontextmanager
async def connected(handle):
    """A socket whose peer answers with `handle`, and the raw socket under it."""
    ours, theirs = socket.socketpair()
    async with background() as nursery:
        nursery.start_soon((control := ControlSocket(ours, "the peer", None)).run)
        nursery.start_soon(ControlSocket(theirs, "us", handle).run)
        yield control, ours


async def test_messages_of_any_size_and_bytes_arrive_in_order():
    async def handle(message):
        seen.append(message)
        if isinstance(message, messages.Admit):
            await trio.lowlevel.checkpoint()

    seen, request = [], Request(command=["\udcff\n\0", "é" * 2**20])
    async with connected(handle) as (control, _), trio.open_nursery() as nursery:
        nursery.start_soon(control.call, messages.Admit(request))
        await trio.lowlevel.checkpoint()
        await trio.lowlevel.checkpoint()
        control.notify(messages.Release(request.id))
        await control.call(messages.Flush())
    assert list(map(type, seen)) == [messages.Admit, messages.Release, messages.Flush]
    assert seen[0].request.command == request.command


@pytest.mark.parametrize(
    "error", [Refused(429, "full"), NotFound("gone"), ConnectionRefusedError(111, "refused")]
)
async def test_an_error_reaches_the_caller_as_itself(error):
    async def handle(message):
        raise error

    async with connected(handle) as (control, _):
        with pytest.raises(type(error)) as raised:
            await control.call(messages.Flush())
    assert (str(raised.value), vars(raised.value)) == (str(error), vars(error))


async def test_a_later_release_may_add_fields_and_messages():
    async def handle(message):
        seen.append(message)

    class Novelty(messages.Message, frozen=True):
        pass

    seen = []
    async with connected(handle) as (control, raw):
        raw.send(b'{"type": "Release", "body": {"session_id": "a", "new": 1}, "newer": 2}\n')
        control.notify(Novelty())
        with pytest.raises(StreamError, match="restart the server"):
            await control.call(Novelty())
    assert seen == [messages.Release("a")]


async def test_descriptors_go_with_their_own_reply_or_are_closed():
    async def handle(message):
        read, write = os.pipe()
        os.write(write, message.reason.encode())
        os.close(write)
        return WithDescriptors("x" * 100_000, [read])

    async def fetch(name):
        _, [fd] = await control.call_for_descriptors(messages.CountRefusal(name), str)
        with open(fd) as pipe:
            assert pipe.read() == name

    async with connected(handle) as (control, _):
        before = os.listdir("/proc/self/fd")
        async with trio.open_nursery() as nursery:
            for number in range(20):
                nursery.start_soon(fetch, str(number))
        with trio.CancelScope() as scope:
            trio.lowlevel.current_trio_token().run_sync_soon(scope.cancel)
            await fetch("abandoned")
        await fetch("last")
        assert os.listdir("/proc/self/fd") == before


async def test_descriptors_that_do_not_fit_fail_only_their_call():
    async def handle(message):
        reply = WithDescriptors(None, [os.dup(2)])
        if message.reason == "short":
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, usual[1]))
        return reply

    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    async with connected(handle) as (control, _):
        try:
            with pytest.raises(OSError, match="Too many open files"):
                await control.call_for_descriptors(messages.CountRefusal("short"))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, usual)
        _, [fd] = await control.call_for_descriptors(messages.CountRefusal(""))
        os.close(fd)


async def test_a_silent_or_stopped_peer_is_an_error(autojump_clock):
    ours, theirs = socket.socketpair()
    async with background() as nursery:
        nursery.start_soon((control := ControlSocket(ours, "the peer", None)).run)
        with theirs, pytest.raises(Unavailable, match="the peer does not answer"):
            await control.call(messages.Flush())
        assert trio.current_time() == CALL_TIMEOUT
        with pytest.raises(Unavailable, match="the peer has stopped"):
            await control.call(messages.Flush())
