"""What a worker asks of the job table, which is usually in another process.

Every call may be repeated, and none leaves anything for its caller to release. So a worker can die
at any point, and a call that was cut can be made again. After a reload the two sides run different
releases, so the rules of `server/control/messages.py` hold here too.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, ClassVar, Generic, Literal, Protocol, TypeVar

import msgspec

from streamsrv.common.options import ExecOptions
from streamsrv.common.pods import Container, Pod, uid_of
from streamsrv.protocols.remotecommand import Stream, TerminalSize
from streamsrv.server.request import Request
from streamsrv.server.unix.pipes import PipeWriter

R = TypeVar("R")
Overflow = Literal["block", "drop"]
# A `watcher` (`streamsrv:attach`) or an `owner` (`streamsrv:run`) has read all that comes before
# the offset which it asks for. A resumable client is `unconfirmed`, and says so in `Renew` instead.
Reader = Literal["watcher", "owner", "unconfirmed"]

# A call that waits returns after this long with nothing new, since its caller may be gone.
LONGEST_WAIT = 30


class Scope(msgspec.Struct, frozen=True):
    """The container that a job belongs to. A job's name means nothing outside of it."""

    namespace: str
    pod: str
    pod_uid: str
    container: str

    @classmethod
    def of(cls, pod: Pod, container: Container) -> "Scope":
        return cls(pod.namespace, pod.name, uid_of(pod), container.name)

    @property
    def pod_key(self) -> tuple[str, str, str]:
        return self.namespace, self.pod, self.pod_uid


class JobStatus(msgspec.Struct, frozen=True, kw_only=True):
    """A snapshot of a job. It is also the job's record on disk, so new fields need a default."""

    id: str
    name: str
    scope: Scope
    user: str
    started_by: str  # the id of that user's session
    command: Sequence[str]  # the start of it, if it is long
    command_digest: str
    stdin: bool
    tty: bool
    overflow: Overflow
    lease: float  # see `StartJob`
    started: datetime
    finished: datetime | None = None
    state: Literal["running", "exited", "failed"] = "running"
    exit_code: int | None = None
    message: str = ""  # why it has failed
    blocked: bool = False  # whether output is waiting for room in the spool
    stdin_bytes: int = 0
    stdout_bytes: int = 0
    stderr_bytes: int = 0
    kept_bytes: int = 0

    def output_bytes(self, stream: Stream) -> int:
        return self.stdout_bytes if stream is Stream.STDOUT else self.stderr_bytes


class Extent(msgspec.Struct, frozen=True):
    """The bytes from `start` to `end` of a stream, which are in the segment file `segment`."""

    segment: int
    start: int
    end: int
    is_last: bool
    next_end: int = 0  # where the next segment ends so far, if there is one


class InputState(msgspec.Struct, frozen=True):
    """How far a job's input has come, counted from where the current writer's input begins."""

    writer: str
    turn: int  # it grows with each `OpenInput`
    taken: int
    ended: bool
    # With these a writer can check that its input starts with the bytes that have been taken.
    checksum: int = 0
    head: bytes = b""


class TableCall(msgspec.Struct, Generic[R], frozen=True, tag=True):
    """A call whose reply is an `R`. `reply` is that type again, for decoding."""

    reply: ClassVar[Any] = None


class StartJob(TableCall[JobStatus], frozen=True):
    """Start the job that `request` names, unless it exists. Returns once it has started.

    A job with a `lease` is temporary: after that many seconds with no `Renew`, it is hung up and
    removed. With `must_exist`, nothing is ever started.
    """

    reply = JobStatus
    request: Request
    pod: Pod
    container: Container
    overflow: Overflow
    lease: float = 0
    must_exist: bool = False
    options: ExecOptions = msgspec.field(default_factory=ExecOptions)


class FindJob(TableCall[JobStatus], frozen=True):
    """Look a job up by its name."""

    reply = JobStatus
    scope: Scope
    name: str


class ListJobs(TableCall[list[JobStatus]], frozen=True):
    """The jobs of one container, oldest first."""

    reply = list[JobStatus]
    scope: Scope


class JobCall(TableCall[R], frozen=True):
    """A call about one job. It raises `NotFound` once the job has been removed."""

    id: str


class WaitForEnd(JobCall[JobStatus], frozen=True):
    """Wait while the job is running."""

    reply = JobStatus


class WaitForOutput(JobCall[Extent], frozen=True):
    """Wait for output at `offset`, or for its end. If the extent starts later, there is a gap."""

    reply = Extent
    stream: Stream
    offset: int
    reader: Reader


class Renew(JobCall[None], frozen=True):
    """A resumable client is there, and has this much. Keep the rest for it, for `seconds`."""

    stdout: int
    stderr: int
    seconds: float


class OpenInput(JobCall[InputState], frozen=True):
    """Take the input over, and get a pipe to it. The end of that pipe is not the input's end.

    A new `writer`'s input is the job's from its first byte, or with `append` follows it.
    """

    reply = InputState
    writer: str
    append: bool


class WaitForInput(JobCall[InputState], frozen=True):
    """Wait until `turn` is over or, if `taken` is given, until more than that has been taken."""

    reply = InputState
    turn: int
    taken: int | None


class EndInput(JobCall[None], frozen=True):
    """Close the command's stdin at the end of this turn's pipe."""

    turn: int


class ResizeJob(JobCall[None], frozen=True):
    """Set the terminal's size. With `redraw`, signal the command even if it has that size."""

    size: TerminalSize
    redraw: bool = False


class SignalJob(JobCall[None], frozen=True):
    """Signal the job's process group, if it still runs."""

    signal: int


class RemoveJob(JobCall[None], frozen=True):
    """Delete a finished job and its output. With `hang_up`, a running one is hung up first."""

    hang_up: bool = False


AnyCall = (
    StartJob
    | FindJob
    | ListJobs
    | WaitForEnd
    | WaitForOutput
    | Renew
    | OpenInput
    | WaitForInput
    | EndInput
    | ResizeJob
    | SignalJob
    | RemoveJob
)


class Jobs(Protocol):
    """The job table, or a way to it. Both methods raise `StreamError` with the user's message."""

    async def call(self, call: TableCall[R]) -> R: ...

    async def open_input(self, call: OpenInput) -> tuple[InputState, PipeWriter]:
        """The caller owns the pipe."""
