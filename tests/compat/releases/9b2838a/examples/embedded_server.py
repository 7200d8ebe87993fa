"""Serve kubectl from a runtime of your own: python embedded_server.py STATE_FOLDER

Its one pod runs commands on this machine. Put your sandbox's launcher in front of `command`.
"""

import os
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from subprocess import DEVNULL, PIPE

import trio

import streamsrv


class Child(streamsrv.Process):
    def __init__(self, child):
        self.child = child
        self.stdin, self.stdout, self.stderr = child.stdin, child.stdout, child.stderr

    async def wait(self):
        code = await self.child.wait()
        return code if code >= 0 else 128 - code

    def send_signal(self, signal):
        if self.child.returncode is None:
            os.killpg(self.child.pid, signal)


class Sandbox(streamsrv.Runtime):
    async def pods(self):
        return [streamsrv.Pod("sandbox", [streamsrv.Container("main")])]

    @asynccontextmanager
    async def exec(self, pod, container, command, stdio):
        if stdio.tty:
            raise streamsrv.Unsupported("this sandbox has no terminals")
        pipes = {n: PIPE if getattr(stdio, n) else DEVNULL for n in ("stdin", "stdout", "stderr")}
        try:
            child = await trio.lowlevel.open_process(command, process_group=0, **pipes)
        except OSError as error:
            raise streamsrv.StreamError(f"cannot start {command[0]}: {error.strerror}") from None
        async with AsyncExitStack() as stack:
            for stream in filter(None, (child.stdin, child.stdout, child.stderr)):
                stack.push_async_callback(stream.aclose)
            stack.push_async_callback(child.wait)
            stack.callback(child.kill)
            yield Child(child)


async def main(folder):
    settings = streamsrv.Settings(listen="127.0.0.1:0", state_dir=Path(folder))
    async with streamsrv.open_server(Sandbox(), settings) as server:
        print(f"kubectl --kubeconfig {server.kubeconfig} exec sandbox -- date", flush=True)
        await trio.sleep_forever()


if __name__ == "__main__":
    trio.run(main, sys.argv[1])
