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
from streamsrv.server.request import HowKnown, Request
from streamsrv.server.unix.pipes import PipeWriter

R = TypeVar("R")
Overflow = Literal["block", "drop"]

# A call that waits returns after this long with nothing new, since its caller may be gone.
LONGEST_WAIT = 30


class Scope(msgspec.Struct, frozen=True):
    """The container that a job was started in."""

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


class InputState(msgspec.Struct, frozen=True, kw_only=True):
    """How far a job's input has come.

    It is `open` until a client has `ended` it, or it is `closed` because the command reads no more.
    """

    phase: Literal["open", "ended", "closed"] = "open"
    taken: int = 0
    checksum: int | None = 0  # the CRC-32 of what was taken
    writer: str = ""
    writer_start: int = 0  # where in the job's input the writer's own begins
    turn: int = 0  # it grows whenever a connection becomes the writer

    @property
    def progress(self) -> tuple[int, int, bool]:
        """It is greater for a later state."""
        return self.turn, self.taken, self.phase != "open"


class Claim(msgspec.Struct, frozen=True):
    """What a client has shown of itself. `ownership.py` says what that entitles it to."""

    client: str
    is_owner: bool
    repeated: int | None  # how much of the job's input it has repeated; None if it need not
    has_ended: bool  # whether its own input has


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
    stdout_start: int = 0  # the offset of the first byte that is kept
    stderr_start: int = 0
    input: InputState | None = None
    pod_gone: datetime | None = None  # when its pod was found to be deleted
    identity: HowKnown = "unknown"
    groups: Sequence[str] = ()
    starters: Sequence[str] = ()  # the users of whom one has started it; with none, it is anyone's
    starting_client: str = ""  # see `StartJob`

    @property
    def input_state(self) -> InputState:
        """A record that has no `input` tells only the input's length."""
        return self.input or InputState(phase="closed", taken=self.stdin_bytes, checksum=None)

    def output_bytes(self, stream: Stream) -> int:
        return self.stdout_bytes if stream is Stream.STDOUT else self.stderr_bytes

    def kept_from(self, stream: Stream) -> int:
        return self.stdout_start if stream is Stream.STDOUT else self.stderr_start


class Extent(msgspec.Struct, frozen=True):
    """The bytes from `start` to `end` of a stream, which are in the segment file `segment`."""

    segment: int
    start: int
    end: int
    is_last: bool


class TableCall(msgspec.Struct, Generic[R], frozen=True, tag=True):
    """A call whose reply is an `R`. `reply` is that type again, for decoding."""

    reply: ClassVar[Any] = None


class StartJob(TableCall[JobStatus], frozen=True):
    """Start the job that `request` names, unless it exists. Returns once it has started.

    A job with a `lease` is temporary: after that many seconds with no `Renew`, it is hung up and
    removed. With `must_exist`, nothing is ever started. `client` is the secret id of a resumable
    client.
    """

    reply = JobStatus
    request: Request
    pod: Pod
    container: Container
    overflow: Overflow
    lease: float = 0
    must_exist: bool = False
    options: ExecOptions = msgspec.field(default_factory=ExecOptions)
    client: str = ""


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
    """Wait while the job is running. With `fail_if_stuck`, not if it needs an owner to go on."""

    reply = JobStatus
    fail_if_stuck: bool


class WaitForOutput(JobCall[Extent], frozen=True):
    """Wait for output at `offset`, or for its end. If the extent starts later, there is a gap.

    With `claim`, that client has had all that comes before `offset`.
    """

    reply = Extent
    stream: Stream
    offset: int
    claim: Claim | None


class Renew(JobCall[None], frozen=True):
    """An owner has this much of the output, and can be counted on for `seconds`."""

    claim: Claim
    stdout: int
    stderr: int
    seconds: float


class OpenInput(JobCall[InputState], frozen=True):
    """Become the writer if allowed, and get a pipe. The end of that pipe is not the input's end."""

    reply = InputState
    claim: Claim


class WaitForInput(JobCall[InputState], frozen=True):
    """Wait until `turn` is over or, if `taken` is given, until more than that has been taken."""

    reply = InputState
    turn: int
    taken: int | None


class FlushInput(JobCall[InputState], frozen=True):
    """Take all that is in this turn's pipe. With `end`, that is the end of the input."""

    reply = InputState
    turn: int
    end: bool


class ResizeJob(JobCall[None], frozen=True):
    """Set the terminal's size. With `redraw`, signal the command even if it has that size."""

    size: TerminalSize
    redraw: bool = False


class SignalJob(JobCall[None], frozen=True):
    """Signal the job's process group, if it still runs. With no `signal`, ask it to end."""

    signal: int | None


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
    | FlushInput
    | ResizeJob
    | SignalJob
    | RemoveJob
)


class Jobs(Protocol):
    """The job table, or a way to it. Both methods raise `StreamError` with the user's message."""

    async def call(self, call: TableCall[R]) -> R: ...

    async def open_input(self, call: OpenInput) -> tuple[InputState, PipeWriter | None]:
        """There is a pipe if the client has become the writer. The caller owns it."""
