"""The helper that forwards ports into a sandbox, run here with the programs of some images."""

import random
import shutil
import socket
import struct
from contextlib import asynccontextmanager

import pytest
import trio

from streamsrv import ExecOptions
from streamsrv.common.errors import Unsupported
from streamsrv.server.runtime import porthelper
from streamsrv.server.runtime.local.podfile import load_manifests
from streamsrv.server.runtime.local.runtime import ProcessRuntime
from streamsrv.server.runtime.porthelper import HelperHost, PortHelpers
from tests.streams import host
from tests.support.server import PODS
from tests.support.tools import need
from tests.support.waiting import wait_until

IMAGES = {
    "bash": ["sh", "dd", "bash", "perl"],
    "busybox": ["perl"],
    "no perl": ["sh", "dd", "bash"],
}
EITHER = pytest.mark.parametrize("image", ["bash", pytest.param("busybox", marks=pytest.mark.lab)])
DATA = random.Random(1).randbytes(8 * 2**20)


@pytest.fixture
async def dial(tmp_path, nursery):
    """Connect through a helper that has only an image's programs. It yields both ends."""
    await nursery.start((runtime := ProcessRuntime(tmp_path, load_manifests(PODS))).run)
    pod = next(pod for pod in await runtime.pods() if pod.name == "sleeper")
    helpers = PortHelpers()

    def host_with(image):
        if not (folder := tmp_path / image).exists():
            folder.mkdir()
            for name in IMAGES.get(image, ["sh"]):
                (folder / name).symlink_to(need(name))
            for name in ("sh", "dd", "busybox") * (image == "busybox"):
                (folder / name).symlink_to(shutil.which("busybox"))
        options = ExecOptions(env={"PATH": str(folder)})
        return HelperHost(lambda *what: runtime.exec_with(pod, pod.containers[0], *what, options))

    @asynccontextmanager
    async def dial(*images, address="127.0.0.1", listen=True):
        with trio.socket.socket() as listener, trio.fail_after(host.TIMEOUT):
            await listener.bind((address, 0))
            if listen:
                listener.listen()
            hosts, port = list(map(host_with, images)), listener.getsockname()[1]
            async with (
                helpers.dial("pod", hosts, port, ["127.0.0.1", "::1", "127.0.0.2"]) as ours,
                trio.SocketStream((await listener.accept())[0]) as theirs,
            ):
                yield ours, theirs
        await trio.to_thread.run_sync(wait_until, lambda: not host.pids_with(f"\0{port}\0"))

    return dial


async def read_all(stream):
    return b"".join([bytes(piece) async for piece in stream])


async def send_and_end(stream, data):
    await stream.send_all(data)
    await stream.send_eof()


@EITHER
@pytest.mark.parametrize("first", ["client", "pod"])
async def test_either_side_may_end_first_and_neither_waits_for_the_other(dial, image, first):
    async with dial(image) as ends, trio.open_nursery() as nursery:
        early, late = ends if first == "client" else reversed(ends)
        await send_and_end(early, b"early")
        assert await read_all(late) == b"early"
        nursery.start_soon(send_and_end, late, DATA)
        assert await read_all(early) == DATA


@EITHER
async def test_a_pod_that_writes_much_before_it_reads(dial, image):
    async def serve():
        await pod.send_all(DATA)
        assert await read_all(pod) == DATA
        await pod.send_eof()

    async with dial(image) as (ours, pod), trio.open_nursery() as nursery:
        nursery.start_soon(serve)
        nursery.start_soon(send_and_end, ours, DATA)
        assert await read_all(ours) == DATA


@EITHER
async def test_a_reset_is_no_end(dial, image):
    async with dial(image, address="127.0.0.2") as (ours, pod):
        await pod.send_all(b"half")
        assert await ours.receive_some() == b"half"
        pod.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        await pod.aclose()
        with pytest.raises(trio.BrokenResourceError, match="reset"):
            await ours.receive_some()


@EITHER
async def test_a_cut_is_no_end_for_the_pod(dial, image):
    async with dial(image) as (ours, pod):
        await ours.aclose()
        with pytest.raises(trio.BrokenResourceError, match="reset"):
            await pod.receive_some()


@EITHER
async def test_a_refusal_names_the_addresses(dial, image):
    with pytest.raises(ConnectionError, match=r"refused \(tried 127.0.0.1, ::1, 127.0.0.2 in"):
        async with dial(image, listen=False):
            pass


async def test_without_a_means_to_half_close_the_last_reply_comes_and_then_a_cut(dial, monkeypatch):
    monkeypatch.setattr(porthelper, "_LAST_REPLY_TIMEOUT", 1)
    async with dial("no perl") as (ours, pod):
        await pod.send_all(b"reply")
        assert await ours.receive_some() == b"reply"
        await ours.send_eof()
        with pytest.raises(trio.BrokenResourceError, match="cannot be told EOF"):
            await ours.receive_some()


async def test_the_first_container_with_the_programs_serves_and_helpers_are_limited(
    dial, monkeypatch
):
    monkeypatch.setattr(porthelper, "_MAX_PER_POD", 1)
    with pytest.raises(Unsupported, match="needs sh and dd, with bash or busybox"):
        async with dial("only sh"):
            pass
    async with dial("only sh", "bash"):
        with pytest.raises(OSError, match="at most 1 forwarded"):
            async with dial("bash"):
                pass
