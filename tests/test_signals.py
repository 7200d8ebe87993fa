"""The suite gives the same results under `nohup`, in the background, or with signals blocked."""

import subprocess
import sys

from tests.streams.host import signal_masks
from tests.support.tools import ROOT


def test_children_start_with_default_signals():
    assert signal_masks(subprocess.check_output(["cat", "/proc/self/status"], text=True)) == [0, 0]


def test_they_do_even_if_pytest_did_not():
    careless = ["env", "--ignore-signal=INT,HUP,QUIT,TSTP", "--block-signal=INT,TERM,WINCH"]
    test = f"{__file__}::{test_children_start_with_default_signals.__name__}"
    argv = [*careless, sys.executable, "-m", "pytest", "-p", "no:cacheprovider", test]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout
