"""Run a command in the lab while its kubelet has streamsrv for a runtime."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.server import ServerProcess
from tests.support.tools import CONTAINERD, LAB, ROOT

from .targets import COMMON_FLAGS

SOCKET = "unix:///run/streamsrv.sock"


def switch_kubelet(endpoint):
    subprocess.run([ROOT / "tests/lab/lab", "cri", LAB, endpoint], check=True)


def main(command):
    flags = ["--runtime=cri", f"--cri-listen={SOCKET}", *COMMON_FLAGS]
    with tempfile.TemporaryDirectory() as folder, ServerProcess(Path(folder), *flags) as server:
        try:
            switch_kubelet(SOCKET)
            env = os.environ | {"UNDER_KUBELET": f"{server.pid}:{folder}"}
            return subprocess.run(command, env=env).returncode
        finally:
            switch_kubelet(CONTAINERD)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
