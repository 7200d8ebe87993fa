"""A containerd in the lab that no kubelet uses, since a kubelet stops pods that are not its own."""

import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.tools import LAB
from tests.support.waiting import wait_until

IMAGE = "localhost/busybox:lab"


class BareRuntime:
    def __init__(self, socket):
        self.endpoint = f"unix://{socket}"
        self._ctr = ["ctr", f"--address={socket}", "--namespace=k8s.io"]

    def ctr(self, *words):
        return subprocess.run([*self._ctr, *words], capture_output=True, text=True)

    @property
    def containers(self):
        """Sandboxes are among them."""
        listed = self.ctr("containers", "list", "--quiet")
        assert listed.returncode == 0, listed.stderr
        return listed.stdout.split()

    def runs(self, container, text):
        """Whether the command line of a process in the container has `text` in it."""
        for row in self.ctr("tasks", "ps", container).stdout.splitlines()[1:]:
            with suppress(FileNotFoundError, ProcessLookupError):
                if text in Path(f"/proc/{row.split()[0]}/cmdline").read_text():
                    return True
        return False


@contextmanager
def bare_runtime(network=True):
    folder = Path(tempfile.mkdtemp(dir=LAB))  # short, for the sockets; it goes with the lab
    config = (LAB / "containerd.toml").read_text().replace(f"{LAB}/containerd", f"{folder}/root")
    if not network:
        config = config.replace(f"{LAB}/cni", f"{folder}/cni")
    (folder / "config.toml").write_text(config)
    socket = folder / "sock"
    argv = ["containerd", "-c", folder / "config.toml", "-a", socket, "--state", folder / "state"]
    with (folder / "log").open("w") as log, subprocess.Popen(argv, stderr=log) as process:
        try:
            runtime = BareRuntime(socket)
            wait_until(socket.exists)
            wait_until(lambda: not runtime.ctr("images", "import", LAB / "busybox.tar").returncode)
            yield runtime
        finally:
            process.terminate()
