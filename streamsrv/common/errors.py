"""Failures whose message is meant for the user."""

import os
import re
import ssl
from typing import Any


class StreamError(Exception):
    """Something that was asked for could not be done, or did not finish."""


class NotFound(StreamError):
    """There is no such pod or container."""


class Unsupported(StreamError):
    """The runtime does not support this operation."""


class Unavailable(StreamError):
    """The runtime or server cannot be reached, or does not answer in time."""


class NoExitCode(StreamError):
    """A session has failed, so its command may have done all, some or none of its work."""


class ConfigError(StreamError):
    """A flag or a file is wrong."""


class Refused(StreamError):
    """A request that was answered, or is to be answered, with an HTTP error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.status, str(self)), vars(self)


class FileError(StreamError):
    """Something cannot be done with a path in a container.

    `errno` is one of the `errno` module's numbers, or None if the cause is not known.
    """

    def __init__(self, message: str, path: str = "", errno: int | None = None) -> None:
        super().__init__(message)
        self.path = path
        self.errno = errno


class NoSuchFile(FileError):
    """The container has nothing at that path."""


class NoSuchFolder(NoSuchFile):
    """The folder to start in, or to write into, does not exist."""


class NoSuchProgram(NoSuchFile):
    """The container does not have the command's program, so nothing was run."""


def describe(error: BaseException) -> str:
    """An error in the user's terms, without Python's numbers, class names and source lines."""
    if isinstance(error, BaseExceptionGroup):
        return describe(error.exceptions[0])
    if isinstance(error, ssl.SSLError):
        return re.sub(r"^\[[^]]*\] | \(_ssl\.c:\d+\)$", "", error.strerror or str(error))
    if isinstance(error, ConnectionError) and error.errno:
        return os.strerror(error.errno)  # trio's text repeats the address
    if isinstance(error, OSError) and error.strerror:
        name = error.filename2 or error.filename
        return f"{name}: {error.strerror}" if name else error.strerror
    if error.__cause__ and not isinstance(error, StreamError):
        return describe(error.__cause__)
    return str(error) or "the connection broke"
