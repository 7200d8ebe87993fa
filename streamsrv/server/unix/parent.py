"""Noticing the death of the parent process."""

import ctypes
import signal

_PR_SET_PDEATHSIG = 1


def continue_when_parent_dies() -> None:
    """Have the kernel send SIGCONT then, so that even a stopped process gets to clean up."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGCONT), 0, 0, 0)
