"""A job's name is on disk before its command starts, and stays unless that surely did not."""

import errno
import os
from contextlib import asynccontextmanager

import pytest

from streamsrv import (
    Client,
    Container,
    Pod,
    Runtime,
    Settings,
    StreamError,
    Unavailable,
    open_server,
)


class Failing(Runtime):
    """Notes what was on disk at each start, and then raises `error`."""

    def __init__(self, error, synced):
        self.starts = []
        self._error, self._synced = error, synced

    async def pods(self):
        return [Pod("pod", [Container("main")])]

    @asynccontextmanager
    async def exec(self, pod, container, command, stdio):
        self.starts.append(self._synced[-1:])
        raise self._error
        yield


@pytest.mark.parametrize(
    ("error", "starts"),
    [
        (StreamError("the container is paused"), 2),
        (OSError(errno.EMFILE, "Too many open files"), 1),
        (Unavailable("runc did not answer"), 1),
    ],
)
async def test_only_a_sure_refusal_frees_the_name(tmp_path, monkeypatch, error, starts):
    def sync(file):
        synced.append(os.path.basename(os.readlink(f"/proc/self/fd/{file.fileno()}")))

    synced = []
    monkeypatch.setattr(os, "fdatasync", sync)
    runtime = Failing(error, synced)
    for _ in range(2):
        synced.clear()
        async with open_server(
            runtime, Settings(listen="127.0.0.1:0", state_dir=tmp_path)
        ) as server:
            with pytest.raises(StreamError, match=error.args[-1]):
                await Client(server.kubeconfig).run("pod", ["migrate"], job="once")
    assert runtime.starts == [["record"]] * starts
