"""`streamsrv`, with a way to count its live Python objects from outside.

Resident memory is too coarse to show a leak of one small object for each session. Run as a
program, this module is `streamsrv` itself, except that SIGUSR1 makes it print that count.
"""

import gc
import os
import re
import signal
import sys
import urllib.parse

import trio
import trio.testing

from .patched import main
from .waiting import wait_until

PROGRAM = [sys.executable, "-m", __name__]


def live_objects(server):
    """Ask a server that was started as `PROGRAM`, in the root of the checkout."""

    def answers():
        return re.findall(r"(?m)^live objects: (\d+)\n", server.log)

    known = len(answers())
    for pid in (pids := server.pids):
        os.kill(pid, signal.SIGUSR1)
    wait_until(lambda: len(answers()) == known + len(pids), what="the count of objects")
    return sum(map(int, answers()[known:]))


def free_what_is_not_leaked():
    """Call it in the server's thread. These caches are bounded, but fill slowly, like a leak."""
    trio._core._run.GLOBAL_RUN_CONTEXT.runner.deadlines._prune()
    sys._clear_type_cache()
    urllib.parse.clear_cache()  # each streaming URL is new
    gc.collect()


async def _report():
    await trio.testing.wait_all_tasks_blocked(0.1)  # not in the middle of a periodic pod list
    free_what_is_not_leaked()
    os.write(2, b"live objects: %d\n" % sys.getallocatedblocks())


def _on_signal(*_):
    trio.lowlevel.current_trio_token().run_sync_soon(trio.lowlevel.spawn_system_task, _report)


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, _on_signal)
    main()
