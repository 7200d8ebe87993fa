"""Many readers of a log, and a disk that hangs, must leave the rest of the server alone."""

import os
from contextlib import ExitStack, aclosing, closing

import pytest
import trio
from h2.settings import SettingCodes
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from streamsrv.common import limits
from streamsrv.common.errors import StreamError
from streamsrv.protocols import crilog
from streamsrv.server.runtime.local import logwriter
from streamsrv.server.runtime.local.logwriter import LogWriter, Rotation
from streamsrv.server.session import logfiles
from streamsrv.server.session.logpoller import INTERVAL
from streamsrv.server.unix.disk import on_log_disk
from streamsrv.server.unix.logclaim import is_claimed, set_claim
from streamsrv.wire.transport.pacing import Share
from tests.support.waiting import wait_until
from .clocked import CatRuntime
from .turns import counting, frozen, watch_budgets
from .wire import Exec, Http2, connect, head, read_response

LOG = "/containerLogs/default/sleeper/main"
TEXT = b"".join(b"line %d of a log that is not short\n" % number for number in range(20_000))


@pytest.fixture
def log(tmp_path, monkeypatch):
    async def log_file(*_):
        return tmp_path / "0.log"

    monkeypatch.setattr(CatRuntime, "log_file", log_file)
    return tmp_path / "0.log"


@pytest.mark.parametrize(
    "query", ["timestamps=true", "sinceTime=2099-01-01T00:00:00Z", "tailLines=19999&limitBytes=1"]
)
def test_all_readers_together_handle_one_block_in_a_turn(clocked, log, monkeypatch, query):
    log.write_bytes(crilog.encode(1, b"stdout", TEXT))
    server, blocks_in_turns = clocked(), []
    for owner, name in (crilog.Renderer, "receive"), (crilog, "count_full_records"):

        def counted(*arguments, original=getattr(owner, name)):  # noqa: B008
            blocks_in_turns.append(turns.number)
            return original(*arguments)

        monkeypatch.setattr(owner, name, counted)
    with Http2(server) as client, counting(server, calls=False) as turns:
        streams = [client.request(f"{LOG}?{query}") for _ in range(10)]
        assert len({client.response(stream) for stream in streams}) == 1
    assert len(blocks_in_turns) > 100
    assert max(map(blocks_in_turns.count, blocks_in_turns)) <= 2  # a last block may be small


def test_readers_that_take_nothing_stay_near_the_budget(clocked, log, monkeypatch):
    budgets = watch_budgets(monkeypatch)
    log.write_bytes(crilog.encode(1, b"stdout", TEXT))
    server = clocked(buffer_budget=8 * limits.MiB)
    with Http2(server) as client:
        client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 1})
        streams = [client.request(f"{LOG}?timestamps=true") for _ in range(200)]
        client.stalled.update(streams)
        client.until(lambda: len(client.bodies) == len(streams))
        assert 4 * limits.MiB < budgets[0].used < 10 * limits.MiB
        assert server.request(LOG).body == TEXT
    wait_until(lambda: budgets[0].used == 0)


def test_quiet_followers_share_one_trip_to_a_thread(clocked, log, monkeypatch):
    log.write_bytes(crilog.encode(1, b"stdout", b"first\n"))
    server, trips, run_sync = clocked(), [], trio.to_thread.run_sync
    monkeypatch.setattr(
        trio.to_thread, "run_sync", lambda *call, **how: trips.append(1) or run_sync(*call, **how)
    )
    with Http2(server) as client:
        streams = [client.request(f"{LOG}?follow=true") for _ in range(50)]
        client.until(lambda: len(client.bodies) == len(streams))
        wait_until(lambda: len(trips) >= 3 * len(streams))  # to open, to read, and to find no more
        trips.clear()
        wait_until(lambda: server.advance(INTERVAL) or trips)
        for _ in range(5):
            server.advance(INTERVAL)
        assert len(trips) <= 7


def test_a_disk_that_hangs_holds_up_only_the_readers_of_logs(clocked, log):
    os.mkfifo(log)  # opening it waits for a writer
    server = clocked()
    with ExitStack() as stack:
        readers = [stack.enter_context(connect(server)) for _ in range(50)]
        with frozen(server):
            for sock in readers:
                sock.sendall(head(LOG))
        server.advance()
        try:
            with Exec(server, "cat") as session:
                session.echoes(b"not held up")
            others = server.call(trio.to_thread.current_default_thread_limiter)
            assert others.available_tokens > others.total_tokens - on_log_disk.count
        finally:
            stack.callback(os.close, os.open(log, os.O_RDWR))
        assert {read_response(sock).status for sock in readers} == {200}


async def test_a_disk_that_hangs_holds_up_only_the_writer_of_a_log(tmp_path):
    os.mkfifo(path := tmp_path / "0.log")
    async with trio.lowlevel.FdStream(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as disk:
        with closing(LogWriter(path, Rotation())) as writer:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(writer.write, b"stdout", TEXT)
                decoder, written = crilog.Decoder(), b""
                while len(written) < len(TEXT):  # the write ends only if this task gets to run
                    records = decoder.receive(await disk.receive_some())
                    written += b"".join(record.content for record in records)
    assert written == TEXT


async def test_a_stuck_follower_holds_up_the_writer_only_so_long_and_is_failed(log, monkeypatch):
    monkeypatch.setattr(logwriter, "_CLAIM_TIMEOUT", 0)
    with closing(LogWriter(log, Rotation(max_size=1, max_files=2))) as writer:
        async with aclosing(await logfiles.LogFiles.open(log, follow=True)) as files:
            for line in b"a\n", b"b\n", b"c\n":
                await writer.write(b"stdout", line)
            assert len(list(log.parent.glob("0.log*"))) == 2
            await files.look_ahead()
            with pytest.raises(StreamError, match="fell behind"):
                await files.advance()


async def test_a_follower_claims_its_newest_file_while_it_can_hold_more(log, monkeypatch):
    def claims():
        return [is_claimed(path) for path in [*sorted(log.parent.glob("0.log.*")), log]]

    monkeypatch.setattr(logfiles, "_MAX_HELD", 3)
    with closing(LogWriter(log, Rotation(max_size=1))) as writer:
        async with aclosing(await logfiles.LogFiles.open(log)):
            assert claims() == [False]
        async with aclosing(await logfiles.LogFiles.open(log, follow=True)) as files:
            await writer.write(b"stdout", b"a\n")
            assert claims() == [True, False]
            await files.look_ahead()
            assert claims() == [False, True]
            await writer.write(b"stdout", b"b\n")
            await files.look_ahead()
            assert claims() == [False, False, False]
            await files.advance()
            assert files.should_look_ahead(log.stat())
            await files.look_ahead()
            assert claims() == [False, False, True]
        assert not any(claims())


async def test_a_follower_may_advance_while_a_slow_thread_moves_its_claim(log, monkeypatch):
    def overtaken(file, claimed):
        if files.has_next:
            trio.from_thread.run(files.advance)
        set_claim(file, claimed)

    with closing(LogWriter(log, Rotation(max_size=1))) as writer:
        async with aclosing(await logfiles.LogFiles.open(log, follow=True)) as files:
            await writer.write(b"stdout", b"a\n")
            monkeypatch.setattr(logfiles, "set_claim", overtaken)
            await files.look_ahead()
            assert not files.has_next
            assert is_claimed(log)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None)
@given(
    st.lists(st.sampled_from([b"a\n", b"a\nb\nc\n", b"part", b"x" * 200 + b"\n"]), max_size=12),
    st.integers(0, 12),
    st.integers(20, 300),
)
def test_the_tail_is_found_across_blocks(tmp_path, monkeypatch, writes, lines, block):
    monkeypatch.setattr(logfiles, "_TAIL_CHUNK", block)
    path = tmp_path / "0.log"
    path.write_bytes(b"".join(crilog.encode(1, b"stdout", data) for data in writes))

    async def tail():
        files = await logfiles.LogFiles.open(path)
        await files.seek_to_tail(lines, Share().take)
        rest = await files.read(limits.MiB)
        await files.aclose()
        return crilog.Renderer([b"stdout"], None, False).receive(rest)

    expected = b"".join(writes).splitlines(keepends=True)[-lines:] if lines else []
    assert trio.run(tail) == b"".join(expected)
