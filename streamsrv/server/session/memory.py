"""Keeping the memory of many sessions cheap to hold, and returning it when they have ended."""

import ctypes
import gc

_MIN_DROP = 50


def pace_collections() -> None:
    """Collect the whole heap only when it has doubled. For a process that is the server's own.

    Python does so at each growth by a quarter, and thousands of sessions all stall meanwhile.
    """
    young, middle, least = gc.get_threshold()
    step = max(1, young * middle)  # the new objects for each count toward a full collection

    def pace(phase: str, info: dict[str, int]) -> None:
        if (phase, info["generation"]) == ("stop", 2):
            gc.set_threshold(young, middle, max(least, len(gc.get_objects()) // step))

    gc.callbacks.append(pace)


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
