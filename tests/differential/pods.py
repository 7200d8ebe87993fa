"""The pod in which programs run, as the test sees it without going through the node."""

import os
import signal
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.streams.targets import LAB_PODS, manifest
from tests.support.gvisor import Sandbox
from tests.support.kubectl import Kubectl
from tests.support.node import api, unique
from tests.support.tools import LAB
from tests.support.waiting import wait_until

NOHUP = '#!/bin/sh\ntrap "" HUP; exec "$@"\n'  # the lab's busybox has none


class OnHost:
    """A pod under runc. `folder` is the host's path to its /work."""

    runtime_class = None

    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        pid = next(pid for pid, cwd, _ in self.processes() if cwd == f"/work/{name}")
        self._proc = Path(f"/proc/{pid}/root/proc")

    def processes(self):
        """The pid, working folder and words of each."""
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):
                if (cwd := os.readlink(f"/proc/{pid}/cwd")).startswith("/work/"):
                    yield int(pid), cwd, Path(f"/proc/{pid}/cmdline").read_text().split("\0")

    def runs(self, own_pid):
        """Whether the process runs that has this pid in the pod."""
        return os.path.exists(self._proc / str(own_pid) / "cwd")

    def kill(self, pid):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


class InGvisor:
    """The same for a pod in gVisor, whose RuntimeClass lets it open the host's FIFOs."""

    runtime_class = "gvisor-hostnet"

    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        sandbox = Sandbox.of_pod(name)
        self.processes, self.kill = sandbox.processes, sandbox.kill

    def runs(self, own_pid):
        return any(process.pid == own_pid for process in self.processes())


KINDS = {"runc": OnHost, "gvisor": InGvisor}


@contextmanager
def new_pod(kind):
    """Its first process reaps orphans."""
    name, view = unique("differential"), KINDS[kind]
    mounts = [{"name": "work", "mountPath": "/work"}]
    pod = manifest(name, "sleep inf & wait", volumeMounts=mounts, workingDir=f"/work/{name}")
    with TemporaryDirectory(dir=LAB, ignore_cleanup_errors=True) as folder:
        Path(folder, name).mkdir()
        volumes = [{"name": "work", "hostPath": {"path": folder}}]
        pod["spec"] |= {"nodeName": "real", "runtimeClassName": view.runtime_class}
        api("POST", LAB_PODS, pod | {"spec": pod["spec"] | {"volumes": volumes}})
        try:
            wait_until(lambda: api("GET", f"{LAB_PODS}/{name}")["status"]["phase"] == "Running", 90)
            install = "sh", "-c", 'printf %s "$0" > /bin/nohup; chmod +x /bin/nohup', NOHUP
            Kubectl(LAB / "admin.kubeconfig").output("exec", name, "--", *install)
            yield view(name, Path(folder))
        finally:
            api("DELETE", f"{LAB_PODS}/{name}", {"gracePeriodSeconds": 1})
