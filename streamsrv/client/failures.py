"""Telling what a node or a tool in a container means by its message."""

import errno
import os
import re

from streamsrv.common.errors import (
    FileError,
    NoExitCode,
    NoSuchFile,
    NoSuchFolder,
    NoSuchProgram,
    StreamError,
    Unsupported,
)
from streamsrv.protocols import status

# The words of the C library, of shells that shorten them, and of our own scripts
_REASONS = {
    "no such f": errno.ENOENT,
    "nonexistent": errno.ENOENT,
    "does not exist": errno.ENOENT,
    "permission denied": errno.EACCES,
    "not permitted": errno.EPERM,
    "not a directory": errno.ENOTDIR,
    "not a folder": errno.ENOTDIR,
    "is a directory": errno.EISDIR,
    "is a folder": errno.EISDIR,
    "file exists": errno.EEXIST,
    "not empty": errno.ENOTEMPTY,
    "read-only file system": errno.EROFS,
    "no space left": errno.ENOSPC,
    "too many levels": errno.ELOOP,
    "name too long": errno.ENAMETOOLONG,
    "resource busy": errno.EBUSY,
}
_BUILTIN = re.compile(r"""["`']streamsrv:\w+\\?["`']""")
_WORKDIR = re.compile("--workdir |working directory")


class NoBuiltins(Unsupported):
    """A runtime has looked for a built-in command in the container."""

    def __init__(
        self,
        message: str = (
            "this pod's node does not run streamsrv, or runs it without --builtins; nothing was run"
        ),
    ) -> None:
        super().__init__(message)


def file_error(path: str, complaint: str, missing: type[NoSuchFile] = NoSuchFile) -> FileError:
    """The error for a tool's line about `path`, which ends with a colon and the reason."""
    reason = complaint.strip().rpartition(": ")[2]
    number = next((number for words, number in _REASONS.items() if words in reason.lower()), None)
    if number != errno.ENOENT:
        return FileError(f"{path}: {reason}", path, number)
    why = "no such folder" if missing is NoSuchFolder else "no such file or folder"
    return missing(f"{path}: {why} in the container", path, number)


def explain(
    program: str | None,
    workdir: str | None,
    message: str,
    otherwise: type[StreamError] = NoExitCode,
) -> StreamError:
    """The error for a session that has ended with `message` in place of an exit code."""
    text = message.replace("Internal error occurred: ", "")
    code = status.shell_code(text)
    if code == 127 and _BUILTIN.search(text):
        return NoBuiltins()
    if workdir and _WORKDIR.search(text):
        return file_error(workdir, text, NoSuchFolder)
    if program and code == 127:
        return NoSuchProgram(f"{program}: no such program in the container", program, errno.ENOENT)
    if program and code == 126:
        number = errno.ENOEXEC if "format error" in text else errno.EACCES
        return FileError(f"{program}: cannot be run: {os.strerror(number)}", program, number)
    return otherwise(text)
