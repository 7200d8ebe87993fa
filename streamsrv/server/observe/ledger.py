"""What a worker reports to the server's account of its sessions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from streamsrv.server.request import Request

SESSION_VERBS = ("exec", "attach", "run", "portforward", "logs")
JOB_VERB = "job"  # a job is admitted and audited as a session is, but has limits of its own
# An exec that only asks for a ticket is counted, but not audited: the ticket's own session is.
TICKET_VERB = "ticket"
METRICS_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@dataclass(frozen=True, slots=True)
class Ending:
    """How a session ended, as the audit log and the metrics give it."""

    outcome: str
    message: str = ""
    exit_code: int | None = None
    ports: Sequence[int] = ()
    bytes_in: int = 0
    bytes_out: int = 0
    duration: float = 0.0
    toolbox: bool = False


@dataclass(frozen=True, slots=True)
class Usage:
    """What one of the server's processes holds now, for the metrics."""

    tasks: int = 0
    buffer_bytes: int = 0
    spool_bytes: int = 0


class Ledger(ABC):
    """What is counted for the whole server, however many workers come and go.

    A session takes its place with `admit`, gets its outcome with `record_end`, and gives up its
    place with `release`. Only plain values pass, since the ledger may be in another process.
    """

    @abstractmethod
    async def admit(self, request: Request) -> None:
        """Raises `Refused` if there is no room for the session, or it cannot be audited.

        Call `release` afterwards, even if this raises or is cancelled.
        """

    @abstractmethod
    def record_start(self, session_id: str, seconds: float, toolbox: bool) -> None: ...

    @abstractmethod
    def count_bytes(self, session_id: str, bytes_in: int, bytes_out: int) -> None:
        """The counts are the session's totals so far."""

    @abstractmethod
    def record_end(self, session_id: str, ending: Ending) -> None: ...

    @abstractmethod
    def release(self, session_id: str) -> None:
        """The session's connection is closed, so it no longer counts against `--max-sessions`."""

    @abstractmethod
    def count_refusal(self, reason: str) -> None:
        """For a refused connection that is not worth an audit line."""

    @abstractmethod
    def record_refusal(self, request: Request, reason: str, message: str) -> None: ...

    @abstractmethod
    async def flush(self) -> None:
        """Wait briefly until all that was recorded is in the audit log. It never raises."""

    @abstractmethod
    async def render_metrics(self, usage: Usage) -> bytes:
        """`usage` is the caller's own."""
