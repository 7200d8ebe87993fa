"""The server in this process, on a mock clock, for tests of its timers."""

import select
import threading
from concurrent.futures import Future
from contextlib import asynccontextmanager

import trio
import trio.testing

import streamsrv
from tests.support.server import ServerView


class Cat(streamsrv.Process):
    """Copies its input to its output. With no input, it writes one line and exits."""

    def __init__(self, stdio):
        self._done = trio.Event()
        sender, self.stdout = trio.testing.memory_stream_one_way_pair()
        close = sender.close_hook
        sender.close_hook = lambda: (close(), self._done.set())
        self.sender = sender
        self.stdin = sender if stdio.stdin else None

    async def wait(self):
        await self._done.wait()
        return 0

    def send_signal(self, signal):
        self.sender.close()


class CatRuntime(streamsrv.Runtime):
    """The pod `sleeper`, in which every command is a `Cat`."""

    async def pods(self):
        return [streamsrv.Pod("sleeper", [streamsrv.Container("main")])]

    @asynccontextmanager
    async def exec(self, pod, container, command, stdio):
        process = Cat(stdio)
        if not stdio.stdin:
            await process.sender.send_all(b"output\n")
            process.sender.close()
        yield process


class ClockedServer(ServerView):
    """Serves from a thread, within a `with` block. Its time passes only in `advance`."""

    def __init__(self, folder, **settings):
        super().__init__(folder)
        self._settings = streamsrv.Settings(listen="127.0.0.1:0", state_dir=self.state, **settings)
        self._clock = trio.testing.MockClock()
        self._stop = trio.Event()
        self._token, self._finished = Future(), Future()

    def advance(self, seconds=0):
        """Let the server handle all that was sent to it, and then what is due in `seconds`."""

        async def advance():
            await trio.testing.wait_all_tasks_blocked()
            self._clock.jump(seconds)
            await trio.testing.wait_all_tasks_blocked()

        trio.from_thread.run(advance, trio_token=self._token.result())

    def call(self, function):
        """Call `function` in the server's thread."""
        return trio.from_thread.run_sync(function, trio_token=self._token.result())

    def _run(self):
        try:
            self._finished.set_result(trio.run(self._serve, clock=self._clock))
        except BaseException as error:
            (self._finished if self._token.done() else self._token).set_exception(error)

    async def _serve(self):
        async with streamsrv.open_server(CatRuntime(), self._settings):
            self._token.set_result(trio.lowlevel.current_trio_token())
            await self._stop.wait()
            self._clock.autojump_threshold = 0  # shutdown has timers too

    def __enter__(self):
        threading.Thread(target=self._run, daemon=True).start()
        try:
            self._token.result(60)
            self.wait_ready()
        except BaseException:
            self._token.add_done_callback(self._ask_to_stop)  # also if it starts only later
            raise
        return self

    def _ask_to_stop(self, token):
        if not token.exception():
            token.result().run_sync_soon(self._stop.set)

    def __exit__(self, *_):
        self._ask_to_stop(self._token)
        self._finished.result(60)


def is_closed(sock):
    """Whether the server has closed its end. This reads nothing and does not wait."""
    poll = select.poll()
    poll.register(sock, select.POLLRDHUP)
    return bool(poll.poll(0))
