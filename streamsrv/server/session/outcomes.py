"""The ways in which a session can end."""

from dataclasses import dataclass, field

from streamsrv.common.errors import Refused, StreamError, Unavailable, describe
from streamsrv.protocols.status import Exited, Failed


@dataclass(frozen=True, slots=True)
class Completed:
    """A normal end that has no exit code, such as the end of a log or of an attach."""


@dataclass(frozen=True, slots=True)
class HandedOff(Completed):
    """The client gets a ticket in place of a status. Nothing else may see it."""

    ticket: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class Disconnected:
    """The client left before the session had another outcome."""


class Forbidden(Failed):
    """A failure that the audit log also gives as a refusal: the command is not allowed."""


class Dismissed(Failed):
    """An operator has ended the session, or its user has lost the right to it. It is final."""


class Interrupted(Failed):
    """A failure of the way to the command, after which a resumable client connects again."""


Outcome = Exited | Completed | Failed | Disconnected


def failure_of(error: StreamError | OSError, prefix: str = "") -> Failed:
    message = prefix + describe(error)
    if isinstance(error, Refused) and error.status == 403:
        return Forbidden(message)
    return Interrupted(message) if isinstance(error, Unavailable | OSError) else Failed(message)
