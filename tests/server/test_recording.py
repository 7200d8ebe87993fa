"""Recordings, played by the real asciinema."""

import json
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

from streamsrv.common import limits
from streamsrv.common.tasks import background
from streamsrv.protocols.remotecommand import Stream, TerminalSize
from streamsrv.server.observe.recording import Recording
from streamsrv.server.request import Request
from tests.session.harness import TRANSPORTS, open_node
from tests.support.kubectl import Kubectl
from tests.support.terminal import Terminal
from .observing import json_lines
from .wire import Exec


def play(path):
    argv = [sys.executable, "-m", "asciinema", "play", "--speed=1000", path]
    environment = {
        "ASCIINEMA_CONFIG_HOME": str(path.parent.parent / "asciinema"),
        "LANG": "C.UTF-8",
    }
    with Terminal(argv, env=environment) as terminal:
        assert terminal.finish() == 0, terminal.screen
        return terminal.screen


def events(path, kind):
    return [text for _, found, text in json_lines(path)[1:] if found == kind]


@pytest.mark.parametrize("flavour", ["websocket", "spdy"])
def test_a_terminal_session_is_recorded_without_its_input(server, audit, flavour):
    script = "stty -echo; trap 'stty size' WINCH; echo ready; until read a; do :; done; echo done"
    with Kubectl(server.kubeconfig, flavour) as kubectl:
        argv = ["exec", "-it", "sleeper", "--", "sh", "-c", script]
        terminal = kubectl.on_terminal(*argv, rows=40, columns=132)
        terminal.expect(b"ready")
        terminal.resize(50, 100)
        terminal.expect(b"50 100")
        terminal.type(b"password\r")
        assert terminal.finish() == 0
    cast = server.casts / f"{audit(2)[0]['id']}.cast"
    header, *rest = json_lines(cast)
    # On a busy machine the first size may come too late for the header.
    sizes = [f"{header['width']}x{header['height']}", *events(cast, "r")]
    assert sizes[-2:] == ["132x40", "100x50"]
    assert (header["version"], header["title"]) == (
        2,
        "streamsrv-client: exec default/sleeper/main",
    )
    assert abs(header["timestamp"] - time.time()) < 600
    assert [event[0] for event in rest] == sorted(event[0] for event in rest)
    assert cast.stat().st_mode & 0o777 == 0o600
    assert "password" not in cast.read_text()
    assert play(cast).split()[-4:] == [b"ready", b"50", b"100", b"done"]


@pytest.mark.parametrize("prefix", [[], ["streamsrv:run", "--job=a", "--"]], ids=["exec", "job"])
@pytest.mark.parametrize("with_input", [False, True])
@pytest.mark.sampled
def test_without_a_terminal_the_start_of_each_stream_is_recorded(
    start, tmp_path, prefix, with_input
):
    flags = f"--record-dir={tmp_path}/casts", "--record-stream-size=300000"
    server = start(*flags, *["--record-input"] * with_input)
    data, script = b"0123456789" * 500_000, "cat; echo -n last >&2"
    done = Kubectl(server.kubeconfig).run(
        "exec", "-i", "sleeper", "--", *prefix, "sh", "-c", script, input=data
    )
    assert (done.returncode, done.stdout == data) == (0, True)
    server.stop()
    casts = list((tmp_path / "casts").iterdir())
    assert len(casts) == 1 + bool(prefix)
    for cast in casts:
        start_of_it = data[:300_000].decode()
        assert "".join(events(cast, "o")).replace("last", "") == start_of_it
        assert "last" in events(cast, "o")
        assert "".join(events(cast, "i")) == start_of_it * with_input
        cut = ["stdin"] * with_input + ["stdout"]
        assert sorted(events(cast, "m")) == [f"{name} was cut after 300000 bytes" for name in cut]
    assert b"0123456789" in play(cast)


def test_split_characters_are_whole_and_input_is_recorded_on_request(start, tmp_path):
    server = start(f"--record-dir={tmp_path}/casts", "--record-input")
    with Exec(
        server, "sh", "-c", "stty raw -echo; printf :; exec dd bs=1 count=8 status=none", tty=1
    ) as session:
        session.expect(b":")
        for piece in (b"\xf0\x9f", b"\x98", b"\x80!\xff", b"\xe2\x82"):
            session.echoes(piece)
        session.status()
    assert session.output == ":😀!".encode() + b"\xff\xe2\x82"
    server.stop()
    (cast,) = (tmp_path / "casts").iterdir()
    assert "".join(events(cast, "i")) == "😀!\ufffd\ufffd"
    assert "".join(events(cast, "o")) == ":😀!\ufffd\ufffd"


@given(st.lists(st.tuples(st.text('a"é😀\x1b', min_size=1), st.integers(1, 900)), max_size=9))
def test_no_event_crosses_a_page(writes):
    """A write that is interrupted by SIGKILL or a power cut ends between two pages."""

    async def record(folder):
        recording = Recording(Path(folder), Request("peer", "id"), with_input=False)
        await recording.start(None)
        for text, times in writes:
            await recording.add(Stream.STDOUT, text.encode() * times)
            await recording.resize(TerminalSize(65535, 65535))
        await recording.aclose()

    with tempfile.TemporaryDirectory() as folder:
        trio.run(record, folder)
        cast = Path(folder, "id.cast")
        assert set(cast.read_bytes()[4095::4096]) <= set(b"\n")
        assert "".join(events(cast, "o")) == "".join(text * times for text, times in writes)
        assert events(cast, "r") == ["65535x65535"] * len(writes)


def test_a_recording_cut_by_a_crash_plays(start, tmp_path):
    server = start(f"--record-dir={tmp_path}/casts")
    with Exec(server, "seq", "inf", tty=1) as session:
        session.expect(b"\n5000\r")
        server.process.kill()
        server.process.wait()
    start(folder=server.state.parent)  # which ends the pod that was left
    (cast,) = (tmp_path / "casts").iterdir()
    assert play(cast).split()[:5000] == [b"%d" % number for number in range(1, 5001)]
    os.truncate(cast, 8192)
    assert play(cast).split()[:500] == [b"%d" % number for number in range(1, 501)]


class SlowDisk:
    """While `answering` is clear, each write to a recording blocks its thread."""

    def __init__(self, monkeypatch):
        self.answering, self.blocked, self.threads = threading.Event(), 0, set()
        self.answering.set()
        write = os.pwrite

        def slowly(*arguments):
            self.threads.add(threading.current_thread())
            self.blocked += not self.answering.is_set()
            assert self.answering.wait(30)
            return write(*arguments)

        monkeypatch.setattr(os, "pwrite", slowly)

    async def until_blocked(self, count=1):
        while self.blocked < count:
            await trio.lowlevel.checkpoint()
        await trio.testing.wait_all_tasks_blocked()


@pytest.fixture
def disk(monkeypatch):
    yield (disk := SlowDisk(monkeypatch))
    disk.answering.set()
    assert threading.main_thread() not in disk.threads


async def start_recorded(node, transport):
    client = await node.call(transport, tty=True)
    client.channels[4].write(b"{}")
    return client, await node.runtime.made.receive()


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_a_slow_disk_holds_up_neither_the_loop_nor_other_threads(tmp_path, disk, transport):
    async def finish(command):
        await command.output.send_all(b"seen\xe2")
        command.exit(0)

    async with open_node(tmp_path, record_dir=tmp_path) as node, background() as nursery:
        recorded = [await start_recorded(node, transport) for _ in range(50)]
        disk.answering.clear()
        for _, command in recorded:
            nursery.start_soon(finish, command)
        await disk.until_blocked(limits.RECORDING_THREADS)

        await trio.to_thread.run_sync(int)
        assert disk.blocked == limits.RECORDING_THREADS
        assert not any(client.connection.buffered for client, _ in recorded)

        disk.answering.set()
        for client, _ in recorded:
            assert (await client.status())["status"] == "Success"
        assert [events(cast, "o") for cast in tmp_path.glob("*.cast")] == [["seen", "\ufffd"]] * 50


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_the_status_waits_until_the_file_is_complete(tmp_path, disk, transport):
    async with open_node(tmp_path, record_dir=tmp_path) as node:
        client, command = await start_recorded(node, transport)
        await command.output.send_all(b"\xe2")
        assert await client.channels[1].receive_some() == b"\xe2"
        disk.answering.clear()
        command.exit(0)
        await disk.until_blocked()
        assert not client.connection.buffered
        disk.answering.set()
        assert (await client.status())["status"] == "Success"


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.sampled
@pytest.mark.full_size
async def test_a_session_fails_if_the_disk_never_answers(mock_clock, tmp_path, disk, transport):
    async with open_node(tmp_path, record_dir=tmp_path) as node:
        disk.answering.clear()
        client = await node.call(transport, tty=True)
        client.channels[4].write(b"{}")
        await disk.until_blocked()
        mock_clock.jump(limits.RECORDING_TIMEOUT)
        message = (await client.status())["message"]
        assert message.endswith("cannot be recorded: the disk did not answer within 30s")
        assert not node.runtime.made.statistics().current_buffer_used
        disk.answering.set()


async def test_a_large_output_is_encoded_over_many_turns(tmp_path, monkeypatch):
    encoded, most, dumps = 0, 0, json.dumps

    def counted(text):
        nonlocal encoded, most
        encoded += len(text)
        most = max(most, encoded)
        return dumps(text)

    async def count_turns():
        nonlocal encoded
        while True:
            encoded = 0
            await trio.lowlevel.checkpoint()

    recording = Recording(tmp_path, Request("peer", "id"), with_input=False)
    await recording.start(None)
    monkeypatch.setattr(json, "dumps", counted)
    async with background() as nursery:
        nursery.start_soon(count_turns)
        await recording.add(Stream.STDOUT, b"x" * limits.MiB)
    await recording.aclose()
    assert 0 < most < 64 * limits.KiB
    assert "".join(events(tmp_path / "id.cast", "o")) == "x" * limits.MiB
