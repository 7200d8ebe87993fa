"""How a command ended, as the server reports it on the error stream."""

import json
import re
from dataclasses import dataclass

from .errors import ProtocolError
from .remotecommand import Version

OPENING = b'{"metadata":{},'  # how every JSON status that `encode` makes begins

# The runtimes say why a program did not start only in words: runc, crun, runsc and ours.
_PROGRAM = (
    r'(?:exec: "|cannot start "|executable file|open executable|the path `'
    r"|error finding executable|failed to load )"
)
_NOT_FOUND = re.compile(_PROGRAM + ".*(?:not found|no such file)", re.IGNORECASE)
_NOT_EXECUTABLE = re.compile(
    _PROGRAM + ".*(?:permission denied|not permitted|a directory|regular file|format error)",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Exited:
    """The command ran and exited with `code`."""

    code: int


@dataclass(frozen=True, slots=True)
class Failed:
    """There is no exit code: the command did not start, or its session ended before it did."""

    message: str


def encode(result: Exited | Failed, version: Version) -> bytes:
    status: dict[str, object]
    match result:
        case Exited(0):
            message, status = "", {"status": "Success"}
        case Exited(code):
            message = f"command terminated with non-zero exit code: exit status {code}"
            # Go clients treat an exit code that does not fit in a byte as a protocol error.
            status = {"status": "Failure", "message": message, "reason": "NonZeroExitCode"}
            status["details"] = _details(code if 0 < code < 256 else 255)
        case Failed(why):
            message = f"Internal error occurred: {why}"
            status = {"status": "Failure", "message": message, "reason": "InternalError"}
            # The official Python client reads a code from any failure. kubectl prints the message.
            status |= {"details": _details(shell_code(why)), "code": 500}
    if not version.status:
        return message.encode(errors="backslashreplace")
    return json.dumps({"metadata": {}, **status}, separators=(",", ":")).encode()


def shell_code(failure: str) -> int:
    """What a shell exits with if it cannot start a program, and otherwise what ssh does."""
    text = failure[-1000:]  # a long command must not make the search slow
    if _NOT_EXECUTABLE.search(text):
        return 126
    return 127 if _NOT_FOUND.search(text) else 255


def _details(code: int) -> dict[str, object]:
    return {"causes": [{"reason": "ExitCode", "message": str(code)}]}


def decode(data: bytes, version: Version) -> Exited | Failed:
    """Parse the whole error stream. An empty one means success before v4, and is an error since."""
    if not version.status:
        return Failed(data.decode(errors="replace")) if data else Exited(0)
    if not data:
        raise ProtocolError("the session ended without a status")
    try:
        status = json.loads(data)
        if status["status"] == "Success":
            return Exited(0)
        if status.get("reason") != "NonZeroExitCode":
            return Failed(str(status.get("message", "the server gave no reason")))
        causes = {cause["reason"]: cause["message"] for cause in status["details"]["causes"]}
        code = int(causes["ExitCode"])
        if not 0 < code < 256:
            raise ValueError(code)
        return Exited(code)
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        raise ProtocolError(f"unreadable status on the error stream: {data[:200]!r}") from None
