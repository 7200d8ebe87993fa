"""Giving memory back to the system after a crowd of sessions has left."""

import ctypes
import gc

_CROWD = 50


class Reclaimer:
    """Left alone, the C library keeps for good what a peak has taken."""

    def __init__(self) -> None:
        self._peak = self._last = 0

    def observe(self, sessions: int) -> None:
        """Call it now and then. It acts once their number has halved and stopped changing much."""
        self._peak = max(self._peak, sessions)
        steady, self._last = abs(sessions - self._last) <= sessions // 10, sessions
        if steady and self._peak - sessions >= max(_CROWD, sessions):
            self._peak = sessions
            gc.collect()
            if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
                trim(0)
