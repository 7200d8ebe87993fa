"""Returning memory to the system after many sessions have ended."""

import ctypes
import gc

_MIN_DROP = 50


class Reclaimer:
    """Makes the C library release free memory, which it would otherwise keep after a peak.

    `Sessions.keep_sweeping` owns it, and calls `observe` on every pass.
    """

    def __init__(self) -> None:
        self._peak = self._last = 0

    def observe(self, sessions: int) -> None:
        """Release memory once `sessions` has fallen to half its peak, and is steady."""
        self._peak = max(self._peak, sessions)
        steady, self._last = abs(sessions - self._last) <= sessions // 10, sessions
        if steady and self._peak - sessions >= max(_MIN_DROP, sessions):
            self._peak = sessions
            gc.collect()
            if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
                trim(0)
