"""A command can tell input that was cut from input that has ended."""

import os
import signal
from contextlib import closing

import pytest

from tests.support.waiting import wait_until
from . import spdy
from .targets import DIRECT, ONCE, OWN_PROCESSES, on
from .wire import V4, V5, WebSocket, command_path

CASES = DIRECT & OWN_PROCESSES


class Upload:
    """A script that commits its input at EOF, and the state of its folder."""

    def __init__(self, target, prelude="", at_eof="true"):
        self._target = target
        self._folder = target.scratch()
        self.script = f"{prelude} cd {self._folder}; cat > new && {at_eof} && mv new committed"
        self.path = command_path("sh", "-c", self.script, streams="stdin stdout")

    def wait_for_data(self):
        wait_until(lambda: self._target.run("cat", f"{self._folder}/new").stdout == b"half")

    def result(self):
        """The files, once no process of the script is left."""
        wait_until(
            lambda: not self._target.shells_with(f"cd {self._folder};"), what="the script to end"
        )
        return self._target.kubectl.sh(f"ls {self._folder}").split()

    def start_half(self):
        client = self._target.start(self.script, stdin=True)
        os.write(client.stdin.fileno(), b"half")
        self.wait_for_data()
        return client


# How soon an API server's translator closes depends on the load, so `tests/session` has that case.
@on(OWN_PROCESSES, without=[("under-kubelet", "websocket"), ("node", "websocket")])
@pytest.mark.sampled
def test_a_killed_client_commits_nothing(target):
    upload = Upload(target)
    upload.start_half().kill()
    assert upload.result() == ["new"]


@pytest.mark.containerd
@on({"stream"})
@pytest.mark.sampled
def test_the_runtime_is_not_told_that_cut_input_has_ended(target):
    # containerd 2 closes stdin and then kills the script. A quick one can commit in between.
    upload = Upload(target, at_eof="sleep 5")
    upload.start_half().kill()
    assert upload.result() == {"current": ["new"], "old": ["committed"]}[os.environ["LAB_STACK"]]


@on({"process", "cri", "gvisor"}, always=("gvisor", "spdy"))
@pytest.mark.parametrize("ending", ["kill policy", "idle", "crash", "ignored hangup"])
@pytest.mark.sampled
def test_no_other_ending_commits_half(target, ending):
    flags = {"kill policy": ["--on-disconnect=kill"], "idle": ["--idle-timeout=5s"]}
    target.configure(*flags.get(ending, []))
    upload = Upload(target, "trap '' HUP;" * (ending == "ignored hangup"))
    client = upload.start_half()
    if ending == "crash":
        os.kill(target.server.worker, signal.SIGKILL)
    elif ending != "idle":
        client.kill()
    assert upload.result() == ["new"]


@on({"cri"})
def test_a_server_that_stops_commits_nothing(target, shared_target):
    upload = Upload(shared_target("cri"))
    target.configure("--shutdown-grace=0")
    client = target.start(upload.script, stdin=True)
    os.write(client.stdin.fileno(), b"half")
    upload.wait_for_data()
    target.server.stop()
    assert upload.result() == ["new"]


@on(CASES, ONCE)
@pytest.mark.parametrize("protocol", [V4, V5])
@pytest.mark.parametrize(("code", "files"), [(1000, ["committed"]), (1001, ["new"])])
@pytest.mark.sampled
def test_only_a_normal_close_frame_ends_the_input(target, protocol, code, files):
    upload = Upload(target)
    with closing(WebSocket(target, upload.path, protocol)) as client:
        client.write(0, b"half")
        upload.wait_for_data()
        client.frames.send_close(code)
        client.flush()
        assert upload.result() == files


@on({"process"}, ONCE)
def test_a_go_client_that_gives_up_commits_nothing(target):
    """On a cancelled context, client-go resets each stream and then closes in order."""
    upload = Upload(target)
    with closing(spdy.upgrade(target, upload.path, V4)) as link:
        client = spdy.Spdy(link)
        streams = list(map(client.open, ["error", "stdin", "stdout"]))
        client.write(streams[1], b"half")
        upload.wait_for_data()
        for stream in streams:
            client.reset(stream)
        client.control(spdy.GOAWAY, bytes(8))
    assert upload.result() == ["new"]
