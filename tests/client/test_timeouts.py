"""The client's timeouts, on a mock clock that moves only when a test makes it jump."""

import socket

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from streamsrv import Client, Unavailable
from .gateway import listen
from .support import forwarding


async def test_a_server_that_never_answers_is_given_up_after_30_s(mock_clock, gateway, nursery):
    async def stay_silent(stream):
        await stream.receive_some()
        connected.set()
        await trio.sleep_forever()

    async def run():
        with pytest.raises(Unavailable, match=f"127.0.0.1:{port} did not answer within 30 s"):
            await client.run("sleeper", ["true"])
        gave_up.set()

    connected, gave_up = trio.Event(), trio.Event()
    port = await listen(nursery, stay_silent)
    client = Client(gateway.kubeconfig({"server": f"https://127.0.0.1:{port}"}))
    nursery.start_soon(run)
    await connected.wait()
    for seconds, expected in ((29, False), (1, True)):
        mock_clock.jump(seconds)
        await wait_all_tasks_blocked()
        assert gave_up.is_set() == expected


async def test_without_half_close_a_connection_ends_after_5_s_of_silence(mock_clock, server):
    async def after(seconds):
        await wait_all_tasks_blocked()
        mock_clock.jump(seconds)
        await wait_all_tasks_blocked()

    async def pod_sends(data):
        """Whether `data` reaches the local socket. The sockets' timeouts are in real time."""
        pod.sendall(data)
        return await trio.to_thread.run_sync(local.recv, 100) == data

    failures = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        port = listener.getsockname()[1]
        async with forwarding(server, port, failures.append, protocol="v4") as address:
            with (
                socket.create_connection(address, timeout=30) as local,
                (await trio.to_thread.run_sync(listener.accept))[0] as pod,
            ):
                assert await pod_sends(b"connected")
                await after(6)
                assert await pod_sends(b"there is no limit before the local EOF")
                local.shutdown(socket.SHUT_WR)
                for _ in range(3):
                    await after(4)
                    assert await pod_sends(b"data starts the 5 s again")
                local.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)  # no ACK is delayed
                await after(5)
                with pytest.raises(ConnectionResetError):  # the pod has sent no EOF
                    await trio.to_thread.run_sync(local.recv, 100)
    assert failures == []
