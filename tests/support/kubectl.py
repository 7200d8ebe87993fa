import os
import subprocess
from contextlib import suppress

from .terminal import Terminal
from .tools import TOOLS, need

FLAVOURS = ["websocket", "spdy", "old"]  # without "newest", which only the lab's tools install


class Kubectl:
    """Stock kubectl. Leaving its `with` block kills the processes that it started.

    The flavours `websocket` and `spdy` are 1.34 over that transport. `old` is 1.25, which has
    only SPDY, and `newest` is 1.36 or later, over WebSocket.
    """

    def __init__(self, kubeconfig, flavour="websocket"):
        self.flavour = flavour
        path = TOOLS / flavour / "bin/kubectl" if flavour in ("old", "newest") else None
        cache = kubeconfig.parent / "kubectl-cache"
        self.argv = [need("kubectl", path), f"--kubeconfig={kubeconfig}", f"--cache-dir={cache}"]
        websockets = str(flavour in ("websocket", "newest")).lower()
        self.env = os.environ | {
            "KUBECTL_REMOTE_COMMAND_WEBSOCKETS": websockets,
            "KUBECTL_PORT_FORWARD_WEBSOCKETS": websockets,
        }
        self._started = []

    def run(self, *args, input=b"", timeout=60):
        argv = [*self.argv, *args]
        return subprocess.run(argv, env=self.env, input=input, capture_output=True, timeout=timeout)

    def output(self, *args, **options):
        done = self.run(*args, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    def sh(self, script, pod="sleeper"):
        return self.output("exec", pod, "--", "sh", "-c", script)

    def start(self, *args, **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = subprocess.Popen([*self.argv, *args], env=self.env, **pipes | options)
        self._started.append(process)
        return process

    def on_terminal(self, *args, **options):
        self._started.append(terminal := Terminal([*self.argv, *args], env=self.env, **options))
        return terminal

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            with suppress(BrokenPipeError), process:
                pass
