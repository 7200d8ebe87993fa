"""The ways in which a session can end."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from streamsrv.common.errors import Refused, StreamError, describe
from streamsrv.protocols.status import Exited, Failed

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Completed:
    """A normal end that has no exit code, such as the end of a log or of an attach."""


@dataclass(frozen=True, slots=True)
class Disconnected:
    """The client left before the session had another outcome."""


class Forbidden(Failed):
    """A failure that the audit log also gives as a refusal: the command is not allowed."""


Outcome = Exited | Completed | Failed | Disconnected


def failure_of(error: StreamError | OSError, prefix: str = "") -> Failed:
    is_forbidden = isinstance(error, Refused) and error.status == 403
    return (Forbidden if is_forbidden else Failed)(prefix + describe(error))


@contextmanager
def reporting_errors(
    context: str, request_id: str, end: Callable[[Failed], None]
) -> Iterator[None]:
    """Pass an exception in the block to `end`, as a failure whose message starts with `context`."""
    try:
        yield
    except (StreamError, OSError) as error:
        end(failure_of(error, f"{context}: "))
    except Exception:
        logger.exception("session %s hit a bug", request_id)
        end(Failed(f"{context}: unexpected error; see the server's log"))
