import gc
import os
import subprocess
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

import pytest

from streamsrv.client.forward import routes
from streamsrv.client.offers import OfferPolicy
from streamsrv.client.podclient import PodClient
from streamsrv.client.workloads import PortRoute, Workload
from streamsrv.wire.kubeconfig.loading import load_kubeconfig
from tests.support.terminal import Terminal
from tests.support.tools import STREAMSRV

PODS = Path(__file__).with_name("pods.yaml")
TRANSPORTS = ["websocket", "spdy", "h2"]
REPEATS = 200  # of a test that looks for a race
# For the fixture `each_cli`: our server, and the lab's API server and kubelet
SERVERS_AND_TRANSPORTS = [
    *(pytest.param(("server", name), id=name) for name in TRANSPORTS),
    *(pytest.param(("lab", n), id=f"lab-{n}", marks=pytest.mark.lab) for n in ("auto", "spdy")),
]


@contextmanager
def leaking_no_socket():
    """Fail if the block leaves a socket open, even one that garbage collection would close."""

    def sockets():
        found = set()
        for entry in Path("/proc/self/fd").iterdir():
            with suppress(FileNotFoundError):
                found.add(os.readlink(entry))
        return {name for name in found if name.startswith("socket:")}

    before = sockets()
    gc.disable()
    try:
        yield
        assert sockets() <= before
    finally:
        gc.enable()


@asynccontextmanager
async def forwarding(server, port, report, **offers):
    """What `streamsrv port-forward sleeper :PORT` does, in this loop. Yields the local address."""
    client = PodClient(load_kubeconfig(server.kubeconfig), None, OfferPolicy(**offers))
    pod, route = Workload.parse("sleeper"), PortRoute(0, port)
    async with routes.forwarding(client, pod, None, [route], ["127.0.0.1"], report) as (bound,):
        yield bound.address, bound.port


class Cli(ExitStack):
    """Runs the `streamsrv` command. Leaving the block kills the processes that it started."""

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
