"""Whatever order a session's endings come in, it has one outcome and leaves nothing behind."""

import random
from contextlib import suppress
from signal import SIGCONT, SIGHUP

import trio

from streamsrv.common.tasks import STREAM_GONE

OUTPUT = bytes(range(256)) * 3


async def race(node, transport, rng):
    """The command exits, the client leaves and the server stops, a few task switches apart."""

    async def after_a_few_switches(action):
        for _ in range(rng.randrange(40)):
            await trio.lowlevel.checkpoint()
        with suppress(*STREAM_GONE):
            await action()

    async def run_command():
        for start in range(0, len(OUTPUT), 256):
            await command.output.send_all(OUTPUT[start : start + 256])
        command.exit(0)

    async def shut_down():
        await node.sessions.shut_down(trio.move_on_after(0))

    client, command = await node.start(transport, stdin=rng.random() < 0.5)
    rivals = rng.sample([client.cut, client.connection.close, shut_down], rng.randrange(3))
    async with trio.open_nursery() as nursery:
        for action in run_command, *rivals:
            nursery.start_soon(after_a_few_switches, action)
    await trio.sleep(15)
    return client, command


async def test_the_first_ending_stands(autojump_clock, node_with, transport):
    seen = set()
    for seed in range(300):
        async with node_with(idle_timeout=0) as node:
            await trio.lowlevel.checkpoint()
            tasks = trio.lowlevel.current_statistics().tasks_living
            client, command = await race(node, transport, random.Random(seed))
            _, outcome = node.outcomes
            seen.add(outcome)
            assert command.released_at is not None
            assert trio.lowlevel.current_statistics().tasks_living == tasks
            signals = [signal for _, signal in command.signals]
            assert signals == [] or (signals == [SIGHUP, SIGCONT] and outcome != "completed")
            with suppress(ValueError, *STREAM_GONE):  # no status, since the client had left
                if (await client.status())["status"] == "Success":
                    assert outcome == "completed"
                    assert await client.channels[1].receive_some() == OUTPUT
    assert seen == {"completed", "disconnected", "failed"}
