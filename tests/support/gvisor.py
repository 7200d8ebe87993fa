"""Looking into a gVisor sandbox with runsc itself, since the host does not see its processes."""

import os
import re
import subprocess
import threading
import time
from typing import NamedTuple

from .node import api

SHIM_ROOT = "/run/containerd/runsc/k8s.io"
_LIST = "ls -l /proc/[0-9]*/cwd; head -v -c 4000 /proc/[0-9]*/cmdline"


class SandboxProcess(NamedTuple):
    pid: int
    cwd: str
    argv: list


class Sandbox:
    """One container in gVisor. Threads that list its processes at once share the work."""

    def __init__(self, root, container_id):
        self._runsc, self._id = ["runsc", f"--root={root}"], container_id
        self._lock = threading.Lock()
        self._listed_at, self._processes = 0, []

    @classmethod
    def of_pod(cls, name, namespace="default"):
        (status,) = api("GET", f"/api/v1/namespaces/{namespace}/pods/{name}")["status"][
            "containerStatuses"
        ]
        return cls(SHIM_ROOT, status["containerID"].rpartition("/")[2])

    def sh(self, script, *arguments):
        rights = "--cap=CAP_SYS_PTRACE,CAP_KILL"
        argv = [*self._runsc, "exec", rights, self._id, "/bin/sh", "-c", script, "sh", *arguments]
        done = subprocess.run(argv, input=b"", capture_output=True, timeout=60)
        return os.fsdecode(done.stdout)

    def processes(self):
        """Those that have not exited. None if the container has stopped."""
        asked_at = time.monotonic()
        with self._lock:
            if self._listed_at < asked_at:
                self._listed_at, text = time.monotonic(), self.sh(_LIST)
                folders = dict(re.findall(r"/proc/(\d+)/cwd -> (.*)", text))
                commands = re.findall(r"(?s)==> /proc/(\d+)/cmdline <==\n(.*?)(?=\n==> /|\Z)", text)
                self._processes = [
                    SandboxProcess(int(pid), folders[pid], words.rstrip("\0").split("\0"))
                    for pid, words in commands
                    if pid in folders and _LIST not in words
                ]
            return self._processes

    def kill(self, pid):
        self.sh('kill -9 "$1"', str(pid))

    def stop(self):
        """Kill its main process, which from inside it could not be."""
        subprocess.run([*self._runsc, "kill", self._id, "KILL"], check=True)
