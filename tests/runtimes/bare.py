"""Containers under a bare runc or crun, which tests can look into and reconfigure."""

import json
import os
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from streamsrv.server.unix.children import process_ids, process_stat
from tests.support.oci import SLEEPER, bare_container
from tests.support.waiting import wait_until


@contextmanager
def reconfigured(binary, folder, change):
    """Run the pod `sleeper` with the spec as `change(spec)` leaves it. Yield its main pid."""
    with bare_container(binary, folder, SLEEPER) as name:
        runtime, bundle = [binary, f"--root={folder / 'root'}"], folder / name
        subprocess.run([*runtime, "delete", "--force", name], check=True)
        change(spec := json.loads((bundle / "config.json").read_text()))
        (bundle / "config.json").write_text(json.dumps(spec))
        with (bundle / "log").open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            started = subprocess.run([*runtime, "run", "-d", name], cwd=bundle, **streams)
        assert started.returncode == 0, (bundle / "log").read_text()
        yield json.loads(subprocess.check_output([*runtime, "state", name]))["pid"]


class Bare:
    """A real container, whose starts can be held up inside the container."""

    def __init__(self, binary, folder, name):
        self.binary, self.root, self.files = binary, folder / "root", folder / name / "rootfs"
        self._name = name
        self._idle = self.processes()

    def processes(self):
        def is_inside(pid):
            with suppress(OSError):
                inside = self._name in Path(f"/proc/{pid}/cgroup").read_text()
                return inside and (stat := process_stat(pid)) and stat.state != "Z"

        return set(filter(is_inside, process_ids()))

    def commands(self):
        return self.processes() - self._idle

    def has(self, name):
        return (self.files / "tmp" / name).exists()

    def hold_starts(self):
        """runc and crun look up the user's home folder just before they run the command."""
        (self.files / "etc/passwd").unlink(missing_ok=True)
        os.mkfifo(self.files / "etc/passwd")

    def wait_until_held(self):
        """Return a file. The start goes on when it is closed."""

        def open_fifo():
            with suppress(OSError):  # nobody reads it yet
                return os.open(self.files / "etc/passwd", os.O_WRONLY | os.O_NONBLOCK)

        fifo = open(wait_until(open_fifo), "wb")  # noqa: SIM115
        (self.files / "etc/passwd").unlink()
        return fifo
