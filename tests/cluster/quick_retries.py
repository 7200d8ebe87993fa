"""The `streamsrv` command, with a short pause between the tries of a call to the API server.

A server in another process cannot run on the tests' mock clock. test_timers.py and test_events.py
check the real pauses.
"""

import trio

from streamsrv.cli import main
from streamsrv.server.cluster import events
from streamsrv.server.cluster.backoff import Backoff

PAUSE = 0.5


async def wait_briefly(backoff, why, wait=Backoff.wait):
    with trio.move_on_after(PAUSE):
        await wait(backoff, why)


if __name__ == "__main__":
    Backoff.wait = wait_briefly
    # An event is still given up on after the same time.
    events._TRIES = int(events._TRIES * events.RETRY_INTERVAL / PAUSE)
    events.RETRY_INTERVAL = PAUSE
    main(prog_name="streamsrv")
