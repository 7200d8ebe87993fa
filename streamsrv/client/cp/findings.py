"""What a copy has to tell its user besides success or failure."""

from collections.abc import Callable

from streamsrv.common.errors import StreamError
from streamsrv.common.limits import MiB

# Files in /proc state a size of 0, and a few of them are practically endless.
MAX_UNSTATED = 256 * MiB
CHANGED = "it changed while it was being copied"
TOO_LONG = f"it is over {MAX_UNSTATED // MiB} MiB longer than its stated size"


class Findings:
    """Reports the files of one copy that grew or that cannot be copied. The copy owns it.

    Its methods may be called in any one thread at a time.
    """

    def __init__(self, warn: Callable[[str], None], *, keep_going: bool) -> None:
        self.warn = warn
        self._keep_going = keep_going
        self._left_out = 0

    def grew(self, path: str, copied: int) -> None:
        self.warn(f"{path} grew while it was being copied; the copy has its first {copied} bytes")

    def leave_out(self, what: str, *, is_everything: bool = False) -> None:
        """`what` names a file or folder and its fault. Raises unless the copy is to keep going."""
        if is_everything:
            raise StreamError(what)
        if not self._keep_going:
            raise StreamError(f"{what}; nothing was copied; --keep-going copies what can be read")
        self._left_out += 1
        self.warn(f"not copied: {what}")

    def check_complete(self) -> None:
        """Call it once the copy is in place."""
        if self._left_out:
            raise StreamError(f"the copy is in place, but lacks the {self._left_out} listed above")
