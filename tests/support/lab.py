import subprocess
from contextlib import contextmanager

from .tools import LAB, ROOT


def lab(action, argument):
    subprocess.run([ROOT / "tests/lab/lab", action, LAB, argument], check=True)


@contextmanager
def stopped(part):
    """Only for a test that is marked `disruptive`."""
    try:
        lab("stop", part)
        yield
    finally:
        lab("start", part)
