"""The keys with which a user leaves a terminal's session, while its command goes on."""

DEFAULT_DETACH_KEYS = b"\x10\x11"  # ctrl-p,ctrl-q


class DetachKeys:
    """Finds the detach key sequence in one session's input, even if it is split across reads.

    Pass every read through `filter`, in order, and stop once `pressed` is set.
    """

    def __init__(self, sequence: bytes) -> None:
        self.pressed = False
        self._sequence = sequence
        self._held = b""

    def filter(self, data: bytes) -> bytes:
        """Return the bytes to send to the command. Empty `data` means the end of the input.

        Trailing bytes that could be the start of the sequence are held until the next call.
        """
        if not self._sequence:
            return data
        typed, found, _ = (self._held + data).partition(self._sequence)
        self.pressed, self._held = bool(found), b""
        if data and not found:
            starts = (self._sequence[:size] for size in reversed(range(len(self._sequence))))
            self._held = next(start for start in starts if typed.endswith(start))
        return typed.removesuffix(self._held)
