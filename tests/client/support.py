import os
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.support.terminal import Terminal
from tests.support.tools import STREAMSRV

PODS = Path(__file__).with_name("pods.yaml")
TRANSPORTS = ["websocket", "spdy", "h2"]
# For the fixture `wired`: our server, and the lab's API server and kubelet
WIRES = [
    *(pytest.param(("server", name), id=name) for name in TRANSPORTS),
    *(pytest.param(("lab", n), id=f"lab-{n}", marks=pytest.mark.lab) for n in ("auto", "spdy")),
]


class Cli(ExitStack):
    """The `streamsrv` command. What it starts is killed on the way out."""

    def __init__(self, kubeconfig, *flags):
        super().__init__()
        self.argv = [*STREAMSRV, *flags]
        self.env = os.environ | {"KUBECONFIG": str(kubeconfig)}

    def run(self, *args, input=b"", **options):
        argv = [*self.argv, *map(str, args)]
        options = {"env": self.env, "timeout": 60} | options
        return subprocess.run(argv, input=input, capture_output=True, **options)

    def output(self, *args, **options):
        done = self.run(*args, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    def error(self, *args, **options):
        done = self.run(*args, **options)
        assert done.returncode in (1, 2), done
        (line,) = done.stderr.decode().splitlines()
        assert line.startswith("Error: ")
        return line

    def sh(self, script, *args):
        return self.output("exec", "sleeper", "--", "sh", "-c", script, "sh", *args)

    def start(self, *args, **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        argv = [*self.argv, *map(str, args)]
        return self._own(subprocess.Popen(argv, env=self.env, **pipes | options))

    def on_terminal(self, *args, **options):
        return self._own(Terminal([*self.argv, *map(str, args)], env=self.env, **options))

    def _own(self, process):
        self.enter_context(suppress(BrokenPipeError))
        self.enter_context(process)
        self.callback(process.kill)
        return process
