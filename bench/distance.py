"""Our own client over a long link: WebSocket over HTTP/2, against plain WebSocket."""

import math
import multiprocessing
import socket
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import trio
import yaml

import streamsrv
from .client import check
from .report import Row
from .workloads import MiB, Stopwatch

ROUND_TRIP = 0.1
IN_FLIGHT = 4 * MiB  # as much as Linux lets TCP send unacknowledged, unless it is tuned
SIZE = 96 * MiB


async def _delay(source, sink):
    """Data arrives half a round trip late, and makes room for more a whole one late."""
    room, (late, arrivals) = trio.Semaphore(IN_FLIGHT // 2**16), trio.open_memory_channel(math.inf)

    async def acknowledge():
        await trio.sleep(ROUND_TRIP / 2)
        room.release()

    async def deliver():
        async for due, data in arrivals:
            await trio.sleep_until(due)
            await (sink.send_all(data) if data else sink.send_eof())
            nursery.start_soon(acknowledge)

    async with trio.open_nursery() as nursery, late:
        nursery.start_soon(deliver)
        data = True
        while data:
            await room.acquire()
            data = await source.receive_some(2**16)
            late.send_nowait((trio.current_time() + ROUND_TRIP / 2, data))


@contextmanager
def distant(kubeconfig, folder):
    """Yield a kubeconfig that leads through a relay with the delay, in a process of its own."""
    config = yaml.safe_load(kubeconfig.read_text())
    cluster = config["clusters"][0]["cluster"]
    port = urlsplit(cluster["server"]).port

    async def relay(near):
        with suppress(ExceptionGroup):  # either side may reset its connection at the end
            far = await trio.open_tcp_stream("127.0.0.1", port)
            async with far, trio.open_nursery() as nursery:
                nursery.start_soon(_delay, near, far)
                nursery.start_soon(_delay, far, near)

    async def serve():
        sock = trio.socket.from_stdlib_socket(listener)
        await trio.serve_listeners(relay, [trio.SocketListener(sock)])

    with socket.create_server(("127.0.0.1", 0)) as listener:
        cluster["server"] = f"https://127.0.0.1:{listener.getsockname()[1]}"
        (folder / "distant").write_text(yaml.safe_dump(config))
        process = multiprocessing.get_context("fork").Process(target=trio.run, args=[serve])
        process.start()
    try:
        yield folder / "distant"
    finally:
        process.kill()
        process.join()


async def _transfer(client, pod, is_upload):
    """MiB/s, from the moment that the command is ready."""
    script = "wc -c" if is_upload else f"dd if=/dev/zero bs=1M count={SIZE // MiB} 2> /dev/null"
    command, stdio = ["sh", "-c", f"echo; read _; {script}"], streamsrv.Stdio(stdin=True)
    async with client.exec(pod, command, container="main", stdio=stdio) as process:
        await process.stdout.readline()
        with Stopwatch() as watch:
            await process.stdin.send_all(b"\n" + bytes(SIZE * is_upload))
            await process.stdin.aclose()
            output = await process.stdout.read(SIZE)
        check((int(output) if is_upload else len(output), await process.wait()), (SIZE, 0))
    return SIZE / MiB / watch.seconds


def measure(kubeconfig, folder, pod, rounds):
    with distant(kubeconfig, folder) as far:
        for what in "Download", "Upload":
            title = f"{what} at {ROUND_TRIP * 1000:.0f} ms round trip"
            row = Row(title, "MiB/s", 0.8, reference="websocket")
            for transport in ["h2", "websocket"] * min(rounds, 3):
                client = streamsrv.Client(far, transport=transport)
                row.samples[transport].append(trio.run(_transfer, client, pod, what == "Upload"))
            yield row
