"""The one bound on the memory that all of a server's sessions may hold in buffers."""


class Budget:
    """The bytes that buffers hold now, and the most that they may hold. A worker owns it.

    The worker lowers `limit` by what other workers use, so it can change at any time.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
