"""What a copy has to tell its user besides success or failure."""

from collections.abc import Callable

from streamsrv.common.errors import FileError, StreamError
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

    def leave_out(self, error: FileError, *, is_source: bool = False) -> None:
        """Raises unless the copy is to keep going. A source's own error is raised as it is."""
        if not self._keep_going:
            if not is_source:
                error.args = (f"{error}; nothing was copied; --keep-going copies what can be read",)
            raise error
        self._left_out += 1
        self.warn(f"not copied: {error}")

    def check_complete(self) -> None:
        """Call it once the copy is in place."""
        if self._left_out:
            raise StreamError(
                f"the copy lacks the {self._left_out} listed above; the rest is in place"
            )
