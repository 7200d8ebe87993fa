"""Who may free a job's output, who may write its input, and when its result may be told. No I/O.

A client is a **watcher** (`streamsrv:attach`, `logs`, `wait`) or an **owner** (`streamsrv:run`).
An owner that sends input is a **retry** until it has shown that its input begins with what the job
has taken. The one **writer** is the owner that has last added to the input.

|         | Frees output        | Writes input                   | Is told the job's code once    |
|---------|---------------------|--------------------------------|--------------------------------|
| watcher | Never               | Never                          | it has had its output          |
| retry   | Not yet             | Not yet                        | it is a retry no longer        |
| owner   | What it has been    | By becoming the writer, at the | it has had its output, and its |
|         | sent                | exact end of the job's input   | input is all that the job took |
| writer  | The same            | Until another takes over       | the same; taken over, it fails |

So a client that is refused has changed nothing. Output that is no longer kept fails a client,
unless the job has a terminal or `--overflow drop` was asked for.

`Ownership` is the job's half of these rules, and `Seat` is one client's. They are in different
processes, and a client leaves nothing in the job's half that would have to be released.
"""

import math
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from streamsrv.common.errors import StreamError, Unavailable
from streamsrv.protocols.remotecommand import Stream
from .calls import Claim, InputState, JobStatus, Overflow
from .spool import Spool

# A job whose spool has been full this long, with no owner heard of, is stuck.
STUCK_AFTER = 4


class Ownership:
    """The input of one job, and the right to free its output. The job owns it."""

    def __init__(self, spool: Spool, state: InputState) -> None:
        self.input = state
        self._spool = spool
        self._attended_until = -math.inf

    def may_free(self, claim: Claim) -> bool:
        if not claim.is_owner:
            return False
        if claim.repeated is None or claim.client == self.input.writer:
            return True
        if self.input.phase == "ended" and not claim.has_ended:
            return False
        return claim.repeated >= self.input.taken

    def free(self, claim: Claim, stream: Stream, offset: int) -> bool:
        """The client has had `stream` up to `offset`. Return whether that counts."""
        if allowed := self.may_free(claim):
            self._spool.mark_read(stream, offset)
        return allowed

    def attend(self, claim: Claim, until: float) -> None:
        if self.may_free(claim):
            self._attended_until = max(self._attended_until, until)

    def is_stuck(self, blocked_since: float, now: float) -> bool:
        """Whether the job waits for room that nobody is going to make."""
        return now > max(blocked_since + STUCK_AFTER, self._attended_until)

    def take_over(self, claim: Claim) -> bool:
        """Make the client the writer, if it may be. Each time that begins a new turn."""
        state = self.input
        if not claim.is_owner or state.phase != "open":
            return False
        if claim.client == state.writer:  # it has connected again
            start = state.writer_start
        elif claim.repeated is None:  # it appends
            start = state.taken
        elif claim.repeated == state.taken:
            start = 0
        else:
            return False
        self.input = replace(state, writer=claim.client, writer_start=start, turn=state.turn + 1)
        return True

    def take(self, data: bytes) -> None:
        """The writer has sent `data`, and from now on it must reach the command."""
        state = self.input
        checksum = zlib.crc32(data, state.checksum or 0)
        self.input = replace(state, taken=state.taken + len(data), checksum=checksum)

    def is_writing(self, turn: int) -> bool:
        return self.input.phase == "open" and self.input.turn == turn

    def stop_input(self, phase: Literal["ended", "closed"]) -> None:
        if self.input.phase == "open":
            self.input = replace(self.input, phase=phase)


@dataclass(frozen=True, kw_only=True)
class Wish:
    """What a client asks of a job."""

    client: str  # the same on each of one client's connections
    is_owner: bool = False
    offsets: Mapping[Stream, int] = field(default_factory=dict)  # where each output is to begin
    unwanted: Collection[Stream] = ()  # outputs that an owner is sent only so as to free them
    overflow: Overflow | None = None
    # Input from a file or a pipe is repeated from its start, or appended. What is typed is new.
    input: Literal["repeat", "append", "type"] | None = None
    # For a client that returns after a cut: whether it does, and how far its input has come
    is_resuming: bool = False
    input_offset: int = 0
    input_checksum: int | None = None


class Seat:
    """One connection's place at a job. Its handle owns it, and tells it all that happens.

    Each method, and the constructor, raises `StreamError` once the client cannot be given the
    job's code.
    """

    def __init__(self, wish: Wish, status: JobStatus) -> None:
        self.offsets = dict(wish.offsets)  # how much of each output the client has been sent
        self.known = status.input_state  # the latest news of the job's input
        self.turn: int | None = None  # once this connection has become the writer
        self.offset = wish.input_offset  # how much of its input the client has sent
        self.has_ended = False
        self._wish = wish
        self._status = status
        self._name = status.name
        # Of the client's input so far. None if there is no need to compare, since it is the writer.
        self._checksum = wish.input_checksum if wish.input_offset else 0
        if wish.input != "repeat" or self.known.writer == wish.client:
            self._checksum = None
        for stream, offset in self.offsets.items():
            if offset > (length := status.output_bytes(stream)):
                raise StreamError(
                    f"job {self._name} has written {length} bytes to {stream.name.lower()}, "
                    f"so there is no offset {offset}"
                )
            self._check_gap(stream, status.kept_from(stream))
        if status.state != "failed":
            self._check_join()

    # Output

    def skip_to(self, stream: Stream, start: int) -> int:
        """The stream is kept only from `start` on. Return the size of the gap to report."""
        self._check_gap(stream, start)
        gap = max(0, start - self.offsets[stream])
        self.offsets[stream] += gap
        return 0 if stream in self._wish.unwanted else gap

    def _check_gap(self, stream: Stream, start: int) -> None:
        wish, status = self._wish, self._status
        overflow = wish.overflow if wish.is_owner else status.overflow
        if status.tty or overflow == "drop" or stream in wish.unwanted:
            return
        if start > self.offsets[stream]:
            name = stream.name.lower()
            fate = {
                "running": "was started earlier",
                "exited": f"has exited with code {status.exit_code}",
                "failed": f"has failed ({status.message})",
            }
            raise StreamError(
                f"job {self._name} {fate[status.state]}, and its {name} before byte {start} is no "
                "longer kept; streamsrv:wait gives its result, and the rest comes with "
                f"streamsrv:run --overflow drop or streamsrv:attach --{name}-offset {start}"
            )

    # Input

    @property
    def claim(self) -> Claim:
        wish = self._wish
        repeated = self.offset if wish.input == "repeat" else None
        return Claim(wish.client, wish.is_owner, repeated, self.has_ended)

    @property
    def takes_over_at_once(self) -> bool:
        """A retry takes over only when it has something to add."""
        return self._wish.input in ("append", "type") and self.known.phase == "open"

    @property
    def ends_input(self) -> bool:
        """Whether the end of this client's input is the end of the job's."""
        return self._wish.input != "type" and not self._status.tty

    @property
    def confirmed(self) -> tuple[int, int | None]:
        """How much input the client need never send again, and the checksum to resume with."""
        if self.known.phase != "open":
            return self.offset, self._checksum
        return min(self.offset, self._taken), self._checksum

    @property
    def is_input_delivered(self) -> bool:
        """Whether the job has all of this client's input, or has stopped reading."""
        if self.known.phase == "open" and self._wish.input:
            return self.has_ended and not self.ends_input and self._taken == self.offset
        return self._is_input_settled()

    def skip_known(self, data: memoryview) -> int:
        """Return how much of the client's next `data` is not to be written. The rest is new."""
        size = min(len(data), max(0, self._taken - self.offset))
        self.offset += size
        if self._checksum is not None:
            self._checksum = zlib.crc32(data[:size], self._checksum)
        if size:
            self._compare()
        if size == len(data) or self.known.phase == "open":
            return size
        if self.known.phase == "ended" and self._wish.input != "type":
            raise self._differs()
        self.offset += len(data) - size  # as in a pipe, a command need not read all of its input
        return len(data)

    def reach_end(self) -> None:
        self.has_ended = True
        self._compare()

    def begin_turn(self, state: InputState) -> None:
        """`Ownership.take_over` has made this connection the writer."""
        self.known, self.turn, self._checksum = state, state.turn, None

    def learn(self, state: InputState) -> None:
        """Take news of the job's input. It may come out of order."""
        if not self._wish.input:
            return
        if state.progress < self.known.progress:
            if state.phase != "open":  # the holder has crashed, and the job has failed with it
                self.known = replace(self.known, phase="closed")
            return
        was_writer = self.turn is not None or self.known.writer == self._wish.client
        self.known = state
        if was_writer and state.writer != self._wish.client:
            raise self._taken_over()
        if self.turn not in (None, state.turn):  # one of the two connections is a dead one
            raise Unavailable("the client has connected again")
        self._compare()

    def _check_join(self) -> None:
        wish, known = self._wish, self.known
        if wish.input == "repeat":
            was_writer = self._checksum is None
        else:
            was_writer = wish.is_resuming and bool(known.phase == "open" or wish.input_offset)
        if wish.input and was_writer and known.writer != wish.client:
            raise self._taken_over()
        if known.phase == "open" and self.offset > self._taken:
            raise self._differs()
        self._compare()

    @property
    def _taken(self) -> int:
        """How much of this client's input the job has, if the two inputs are the same."""
        if self.known.writer == self._wish.client:
            return self.known.taken - self.known.writer_start
        return self.known.taken if self._wish.input == "repeat" else 0

    def _compare(self) -> None:
        wish, known = self._wish, self.known
        if wish.input == "append" and known.phase != "open" and known.writer != wish.client:
            raise StreamError(f"job {self._name} takes no more input: its input has ended")
        if wish.input != "repeat":
            return
        if self.has_ended and self.offset < self._taken:
            raise self._differs()
        if known.phase == "ended" and self.offset > self._taken:
            raise self._differs()
        # A record that has no checksum leaves only the length to compare.
        is_comparable = self._checksum is not None and known.checksum is not None
        if is_comparable and self.offset == known.taken and self._checksum != known.checksum:
            raise self._differs()

    def _is_input_settled(self) -> bool:
        """Whether this client's input is known to be the job's, which has stopped."""
        if self._wish.input != "repeat" or self.known.writer == self._wish.client:
            return True
        return self.offset >= self.known.taken and (self.has_ended or self.known.phase == "closed")

    def _differs(self) -> StreamError:
        if not self._status.stdin:
            return StreamError(f"job {self._name} was started without -i, so it takes no input")
        return StreamError(
            f"job {self._name} has already taken {self.known.taken} bytes of another input; "
            "send the same input again, or use another name"
        )

    def _taken_over(self) -> StreamError:
        return StreamError(f"another client has taken over the input of job {self._name}")

    # The result

    def exit_code(self, status: JobStatus) -> int | None:
        """For the status of a job that has finished: its code, or None if that must wait."""
        if status.state == "exited":
            self.learn(status.input_state)
        if any(offset < status.output_bytes(stream) for stream, offset in self.offsets.items()):
            return None
        if status.exit_code is None:
            raise failure(status)
        return status.exit_code if self._is_input_settled() else None


def failure(status: JobStatus) -> StreamError:
    return StreamError(f"job {status.name} has failed: {status.message}")
