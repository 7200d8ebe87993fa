"""Failures whose message is meant for the user."""


class StreamError(Exception):
    """Something that was asked for could not be done, or did not finish."""


class NotFound(StreamError):
    """There is no such pod or container."""


class Unsupported(StreamError):
    """The runtime does not support this operation."""


class Unavailable(StreamError):
    """The runtime or server cannot be reached, or does not answer in time."""


class ConfigError(StreamError):
    """A flag or a file is wrong."""


class Refused(StreamError):
    """A request that was answered, or is to be answered, with an HTTP error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
