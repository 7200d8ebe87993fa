"""Run a command in the lab while its kubelet has streamsrv for a runtime."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import signals
from tests.support.lab import lab
from tests.support.server import ServerProcess
from tests.support.tools import RUNTIME_ENDPOINT
from .targets import COMMON_FLAGS

SOCKET = "unix:///run/streamsrv.sock"


def main(command):
    signals.restore_for_children()
    flags = ["--runtime=cri", f"--cri-listen={SOCKET}", "--builtins", *COMMON_FLAGS]
    with tempfile.TemporaryDirectory() as folder, ServerProcess(Path(folder), *flags) as server:
        try:
            lab("cri", SOCKET)
            env = os.environ | {"UNDER_KUBELET": f"{server.pid}:{folder}"}
            return subprocess.run(command, env=env).returncode
        finally:
            lab("cri", RUNTIME_ENDPOINT)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
