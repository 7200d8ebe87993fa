"""Where the outside programs are. `tests/lab/tools` installs them."""

import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOLS = Path(os.environ.get("LAB_TOOLS") or Path.home() / ".cache/streamsrv-lab")
STREAMSRV = [sys.executable, "-m", "streamsrv"]
LAB = Path(os.environ["LAB"]) if "LAB" in os.environ else None  # set inside the lab
UNDER_KUBELET = os.environ.get("UNDER_KUBELET")  # set by tests.streams.under_kubelet
FULL_SIZE = bool(os.environ.get("FULL_SIZE"))
RUNTIME = os.environ.get("LAB_RUNTIME", "containerd")
RUNTIME_ENDPOINT = f"unix:///run/{RUNTIME}/{RUNTIME}.sock"
RUNC_ROOT = "/run/oci" if RUNTIME == "crio" else "/run/containerd/runc/k8s.io"


def need(name, installed_at=None):
    """The path of a program; the test is skipped without it."""
    path = installed_at or TOOLS / "bin" / name
    found = str(path) if path.exists() else None if installed_at else shutil.which(name)
    return found or pytest.skip(f"{name} is not installed; run tests/lab/tools")
