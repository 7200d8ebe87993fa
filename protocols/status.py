"""How a command ended, as the server reports it on the error stream."""

import json
from dataclasses import dataclass

from .errors import ProtocolError
from .remotecommand import Version

OPENING = b'{"metadata":{},'  # how every JSON status that `encode` makes begins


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
            cause = {"reason": "ExitCode", "message": str(code if 0 < code < 256 else 255)}
            status = {"status": "Failure", "message": message, "reason": "NonZeroExitCode"}
            status["details"] = {"causes": [cause]}
        case Failed(why):
            message = f"Internal error occurred: {why}"
            status = {"status": "Failure", "message": message, "reason": "InternalError"}
            status["code"] = 500
    if not version.status:
        return message.encode(errors="backslashreplace")
    return json.dumps({"metadata": {}, **status}, separators=(",", ":")).encode()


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
        if not 0 < (code := int(causes["ExitCode"])) < 256:
            raise ValueError(code)
        return Exited(code)
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        raise ProtocolError(f"unreadable status on the error stream: {data[:200]!r}") from None
