"""Each timeout of a session, at its default and to the second, on the mock clock."""

from signal import SIGCONT, SIGHUP, SIGKILL, SIGTERM

import pytest
import trio

from streamsrv import TerminalSize
from streamsrv.common.tasks import STREAM_GONE, background
from streamsrv.protocols import portforward
from streamsrv.protocols.remotecommand import V5, Stream, encode_resize
from .harness import MemoryUpgrade, open_stream, read_to_end


def hung_up_at(time):
    return [(time, SIGHUP), (time, SIGCONT)]


async def flood(stream):
    """Return the time at which the stream was closed."""
    with pytest.raises(STREAM_GONE):
        while True:
            await stream.send_all(bytes(65536))
    return trio.current_time()


async def test_a_spdy_client_has_30_seconds_to_open_its_streams(autojump_clock, node_with):
    async with node_with() as node:
        connection, _ = node.connect("/exec/default/pod/main?command=x&output=1", "spdy", V5)
        error = await open_stream(connection, streamtype="error")
        assert b"timed out waiting for client to create streams" in await error.receive_some()
        assert trio.current_time() == 30
        assert node.runtime.made.statistics().current_buffer_used == 0


@pytest.mark.parametrize("sent_at, started_at", [(0.1, 0.1), (0.24, 0.24), (None, 0.25)])
async def test_a_terminal_waits_250_ms_for_its_size(
    autojump_clock, node_with, transport, sent_at, started_at
):
    async with node_with() as node:
        client, size = await node.call(transport, tty=True), sent_at and TerminalSize(100, 30)
        if size:
            await trio.sleep(sent_at)
            client.channels[Stream.RESIZE].write(encode_resize(size))
        command = await node.runtime.made.receive()
        assert (command.started_at, command.stdio.size) == (pytest.approx(started_at), size)


async def test_children_may_hold_the_output_open_for_any_time(autojump_clock, node_with, transport):
    async with node_with() as node:
        client, command = await node.start(transport)
        command.exit(0, close_output=False)
        await trio.sleep(3600)
        await command.output.send_all(b"late")
        command.output.close()
        assert (await client.status())["status"] == "Success"
        assert (await client.output(), command.signals) == (b"late", [])


async def test_children_may_hold_a_terminal_open_for_2_seconds(
    autojump_clock, node_with, transport
):
    async with node_with() as node:
        client, command = await node.start(transport, tty=True)
        command.exit(0, close_output=False)
        await trio.sleep(1.5)
        await command.output.send_all(b"late")
        assert (await client.status())["status"] == "Success"
        assert (trio.current_time(), await client.output()) == (command.started_at + 2, b"late")
        assert command.signals == []


async def test_a_session_times_out_4_hours_after_its_last_data(
    autojump_clock, node_with, transport
):
    async with node_with() as node:
        client, command = await node.start(transport)
        await trio.sleep(99.5)
        await command.output.send_all(b"x")
        assert "idle for 14400s" in (await client.status())["message"]
        assert command.signals == hung_up_at(100 + 4 * 3600)


@pytest.mark.parametrize("exits_at, released_at", [(1, 1), (5, 2)])
@pytest.mark.parametrize("policy, signal", [("hangup", SIGHUP), ("kill", SIGKILL)])
async def test_a_signalled_command_can_write_for_2_seconds(
    autojump_clock, node_with, transport, policy, signal, exits_at, released_at
):
    async with node_with(on_disconnect=policy) as node:
        client, command = await node.start(transport)
        await client.cut()
        await trio.sleep(0.5)
        await command.output.send_all(b"goodbye")
        await trio.sleep_until(exits_at)
        command.exit(129)
        await trio.sleep(1)
        assert (command.signals, command.released_at) == ([(0, signal), (0, SIGCONT)], released_at)
        assert node.outcomes == ["started", "disconnected"]


async def test_a_kept_command_outlives_its_session_and_does_not_delay_shutdown(
    autojump_clock, node_with, transport
):
    async with node_with(on_disconnect="keep") as node:
        client, command = await node.start(transport, stdin=True)
        await client.cut()
        assert await read_to_end(command.input) == b""
        await trio.sleep(1000)
        await command.output.send_all(bytes(10**6))
        await node.sessions.shut_down(trio.CancelScope())
        command.exit(0)
        await trio.sleep(1)
        assert (command.signals, command.released_at) == ([], 1000)


@pytest.mark.parametrize("cleanly, timeout", [(True, 10), (False, 2)])
async def test_input_that_the_command_does_not_take_delays_the_hangup(
    autojump_clock, node_with, transport, cleanly, timeout
):
    async with node_with() as node:
        client, command = await node.start(transport, stdin=True)
        client.stdin.write(b"unread")
        await trio.sleep(100)
        await (client.connection.close() if cleanly else client.cut())
        await trio.sleep(60)
        assert command.signals == [*hung_up_at(100 + timeout), (110 + timeout, SIGKILL)]


@pytest.mark.parametrize("tty, time_to_exit", [(False, 2), (True, 0)])
async def test_a_slow_command_gets_all_input_and_its_end_before_the_hangup(
    autojump_clock, node_with, transport, tty, time_to_exit
):
    async with node_with() as node:
        client, command = await node.start(transport, stdin=True, tty=tty)
        for piece in b"first", b"second":
            client.stdin.write(piece)
            await trio.sleep_until(int(trio.current_time()) + 1)
        await client.connection.close()
        for piece in b"first", b"second":
            await trio.sleep(9)  # 18 s in all, which is past the timeout unless progress renews it
            assert await command.input.receive_some() == piece
        assert await command.input.receive_some() == b""
        await trio.sleep(60)
        assert command.signals == hung_up_at(20 + time_to_exit)


async def test_a_command_that_exits_at_the_end_of_its_input_is_not_signalled(
    autojump_clock, node_with, transport
):
    async with node_with() as node:
        client, command = await node.start(transport, stdin=True)
        client.stdin.write(b"all of it")
        await client.connection.close()
        assert await read_to_end(command.input) == b"all of it"
        await trio.sleep(1.5)
        command.exit(0)
        await trio.sleep(60)
        assert (command.signals, command.released_at) == ([], 1.5)


@pytest.mark.parametrize("policy", ["hangup", "keep"])
async def test_input_that_was_cut_never_ends(autojump_clock, node_with, transport, policy):
    async with node_with(on_disconnect=policy) as node:
        client, command = await node.start(transport, stdin=True)
        client.stdin.write(b"half")
        assert await command.input.receive_some() == b"half"
        await client.cut()
        with trio.move_on_after(1000):
            await command.input.receive_some()
        if policy == "keep":
            assert (trio.current_time(), command.signals) == (1000, [])
        else:  # it ignores SIGHUP, so it is killed before its stdin closes
            assert (trio.current_time(), command.signals) == (10, [*hung_up_at(0), (10, SIGKILL)])


@pytest.mark.parametrize(("closes_after", "eof_at"), [(0.049, None), (0.051, 0.05)])
async def test_a_translators_end_of_input_counts_only_if_it_stays(
    autojump_clock, node_with, monkeypatch, closes_after, eof_at
):
    async def close():
        await trio.sleep(closes_after)
        await client.connection.close()

    monkeypatch.setattr(MemoryUpgrade, "user_agent", "Go-http-client/1.1")
    async with node_with() as node, background() as nursery:
        client, command = await node.start("spdy", stdin=True)
        client.stdin.write(b"half")
        client.stdin.write_eof()
        nursery.start_soon(close)
        assert await read_to_end(command.input) == b"half"
        if eof_at:
            assert (trio.current_time(), command.signals) == (eof_at, [])
        else:
            assert [signal for _, signal in command.signals] == [SIGHUP, SIGCONT, SIGKILL]


@pytest.mark.parametrize("ending", ["idle", "cut"])
async def test_a_command_does_not_start_after_its_session_has_ended(
    autojump_clock, node_with, transport, ending
):
    async with node_with(idle_timeout=20) as node:
        node.runtime.start_time = 25
        client = await node.call(transport)
        if ending == "cut":
            await client.cut()
        await trio.sleep(100)
        assert node.runtime.made.statistics().current_buffer_used == 0


async def test_a_timeout_is_sigterm_and_within_2_seconds_sigkill(
    autojump_clock, node_with, transport
):
    async with node_with() as node:
        client, command = await node.start(transport, words="streamsrv:run --timeout=1m x")
        await trio.sleep(61.9)
        assert command.signals == [(60, SIGTERM), (60, SIGCONT), (61.5, SIGKILL)]
        command.exit(137)
        assert (await client.status())["details"]["causes"][0]["message"] == "124"


async def test_an_attached_client_that_reads_nothing_is_dropped_after_5_seconds(
    autojump_clock, node_with, transport
):
    async with node_with() as node:
        client, container = await node.start(transport, "attach")
        assert await flood(container.output) == 5
        await client.output()
        assert "the client read nothing for 5s" in (await client.status())["message"]
        assert container.signals == []


async def test_the_end_of_an_attached_clients_input_only_detaches_it(
    autojump_clock, node_with, transport
):
    async with node_with() as node:
        client, container = await node.start(transport, "attach", stdin=True)
        client.stdin.write_eof()
        with trio.move_on_after(1):
            pytest.fail(f"the container read {await container.input.receive_some()!r}")
        assert (await client.status())["status"] == "Success"
        assert (trio.current_time(), container.signals) == (2, [])


async def test_shutdown_waits_out_the_grace_and_then_for_the_hangup(
    autojump_clock, node_with, transport
):
    async with node_with() as node:
        client, command = await node.start(transport)
        await node.sessions.shut_down(trio.move_on_after(10))
        assert (trio.current_time(), command.signals) == (12, hung_up_at(10))
        assert (await client.status())["message"].endswith("the server is shutting down")


async def test_a_worker_that_is_cancelled_hangs_up_its_commands(
    autojump_clock, node_with, transport
):
    async with node_with() as node:
        _, command = await node.start(transport)
    assert (command.signals, command.released_at) == (hung_up_at(0), 0)


async def forward(node, connection, request_id):
    """The client's data channel, and the pod's socket."""
    for kind in "error", "data":
        data = await open_stream(connection, streamtype=kind, port="80", requestid=request_id)
    return data, await node.runtime.made.receive()


def tunnel(node):
    return node.connect("/portForward/default/pod", "spdy", portforward.SPDY_VERSION)[0]


@pytest.mark.parametrize("alone", [False, True])
async def test_a_pod_socket_that_blocks_others_is_reset_after_10_seconds(
    autojump_clock, node_with, alone
):
    async with node_with() as node:
        connection = tunnel(node)
        if not alone:
            await forward(node, connection, "0")
        data, _ = await forward(node, connection, "1")
        with trio.move_on_after(1000) as uploading:
            assert await flood(data) == 10
        assert uploading.cancelled_caught == alone


@pytest.mark.parametrize("pauses", [False, True])
async def test_a_half_close_in_mid_download_is_an_abort_unless_the_client_pushes_back(
    autojump_clock, node_with, pauses
):
    async def read():
        await trio.sleep(15 * pauses)  # so the timeout expires while a frame is held up
        await read_to_end(data)

    async with node_with() as node, background() as nursery:
        data, socket = await forward(node, tunnel(node), "0")
        await socket.send_all(bytes(100_000))
        await trio.sleep(1)
        data.write_eof()
        nursery.start_soon(read)
        with trio.move_on_after(60) as downloading, pytest.raises(STREAM_GONE):
            while True:
                await socket.send_all(bytes(100_000))
                await trio.sleep(0.3)
        assert downloading.cancelled_caught == pauses
        assert pauses or 11 <= trio.current_time() <= 11.3
