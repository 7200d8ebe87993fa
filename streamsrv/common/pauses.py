"""Exponential back-off."""


class Pauses:
    """The pauses of one retry loop, in seconds. Each is twice the last, up to `longest`."""

    def __init__(self, first: float, longest: float) -> None:
        self.upcoming = first
        self._first = first
        self._longest = longest

    def take(self) -> float:
        """Return the upcoming pause, and double the one after it."""
        pause = self.upcoming
        self.upcoming = min(2 * pause, self._longest)
        return pause

    def reset(self) -> None:
        self.upcoming = self._first
