"""Which of a job's output is kept, and when the command must wait. There is no I/O here.

Each stream is a run of segments, which are files named for the offset of their first byte. Output
is appended to the last one, and room is made by deleting the first.

A byte that has been sent may still be in the buffers of a proxy, and be lost in a cut. So a reader
does not free room at once: most of a full spool stays behind it, for the client to ask for again.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from streamsrv.common import limits
from streamsrv.protocols.remotecommand import Stream
from .calls import Extent, Overflow
from .quotas import LEAST_ALLOWANCE, Quota

OUTPUTS = Stream.STDOUT, Stream.STDERR
_SEGMENTS = 8  # in a full spool
_KEPT_BEHIND = 3 / 4
# Output is cut after whole pages, so that those of a pipe line up with those of the next segment.
# Some processors copy several times more slowly between pages that are a few bytes out of line.
_PAGE = 4 * limits.KiB


@dataclass
class KeptStream:
    """The offsets of one stream: where its segments begin, its end, and how far it was read."""

    segments: deque[int] = field(default_factory=deque)
    end: int = 0
    read: int = 0

    @property
    def start(self) -> int:
        return self.segments[0] if self.segments else self.end

    def end_of(self, index: int) -> int:
        return self.segments[index + 1] if index + 1 < len(self.segments) else self.end


class Write(NamedTuple):
    """What to do on disk: delete the segments in `drops`, and append `size` bytes to `segment`."""

    drops: list[tuple[Stream, int]]
    stream: Stream
    segment: int
    size: int


class Spool:
    """The account of one job's output. The job owns it, and at last calls `close` and `clear`.

    To add output, call `plan`, carry the result out, and pass it to `commit`. One write at a time.
    """

    def __init__(self, limit: int, quotas: Sequence[Quota], overflow: Overflow) -> None:
        self.streams = {stream: KeptStream() for stream in OUTPUTS}
        self.held = 0
        self.limit = limit
        self._quotas = quotas
        self.overflow = overflow
        self._reserved = LEAST_ALLOWANCE
        self._charged = 0  # to the quotas
        self._charge(0)

    def restore(self, stream: Stream, segments: Sequence[int], end: int) -> None:
        """Take on what an earlier process has spooled."""
        kept = self.streams[stream] = KeptStream(deque(segments), end)
        self._charge(end - kept.start)

    def plan(self, stream: Stream, most: int) -> Write:
        """The write's `size` is 0 if the command must wait. Its `drops` are due even then."""
        drops = []
        while self._allowance() - self.held < _PAGE and (oldest := self._droppable()):
            kept = self.streams[oldest]
            self._charge(kept.start - kept.end_of(0))
            drops.append((oldest, kept.segments.popleft()))
        kept, allowance = self.streams[stream], self._allowance()
        room, segment_size = allowance - self.held, allowance // _SEGMENTS
        is_open = kept.segments and kept.end - kept.segments[-1] + _PAGE <= segment_size
        if drops and room > segment_size // 2:
            is_open = False  # only a new segment can reuse a dropped one's file
        segment = kept.segments[-1] if is_open else kept.end
        size = max(0, min(most, room, segment + segment_size - kept.end))
        if size < most:
            size -= size % _PAGE
        self._charge(size)
        return Write(drops, stream, segment, size)

    def commit(self, write: Write, size: int) -> None:
        """`size` is how much was written, which may be less than was planned."""
        kept = self.streams[write.stream]
        if size and write.segment == kept.end:
            kept.segments.append(write.segment)
        kept.end += size
        self._charge(size - write.size)

    def mark_read(self, stream: Stream, offset: int) -> None:
        kept = self.streams[stream]
        kept.read = max(kept.read, min(offset, kept.end))

    def extent(self, stream: Stream, offset: int, *, is_complete: bool) -> Extent:
        """The first kept bytes from `offset` on. It is empty if there are none."""
        kept = self.streams[stream]
        if (start := max(offset, kept.start)) >= kept.end:
            return Extent(start, start, start, is_complete)
        index = bisect_right(kept.segments, start) - 1
        segment, end = kept.segments[index], kept.end_of(index)
        return Extent(segment, start, end, is_complete and end == kept.end)

    def close(self) -> None:
        """There will be no more output, so it needs no more space than it holds."""
        self._reserved = 0
        self._charge(0)

    def clear(self) -> None:
        """Give up all output. The streams' lengths remain."""
        self._charge(-self.held)
        for kept in self.streams.values():
            kept.segments.clear()

    def _allowance(self) -> int:
        shared = (self._charged + quota.room for quota in self._quotas)
        return max(LEAST_ALLOWANCE, min([self.limit, *shared]))

    def _droppable(self) -> Stream | None:
        """The stream whose first segment may go. A short stream outlasts a long one."""
        streams = [stream for stream in OUTPUTS if self.streams[stream].segments]
        if self.overflow == "block":
            behind = sum(max(0, kept.read - kept.start) for kept in self.streams.values())
            if behind < _KEPT_BEHIND * self.held:
                return None
            streams = [s for s in streams if self.streams[s].end_of(0) <= self.streams[s].read]
        return max(streams, key=lambda s: self.streams[s].end - self.streams[s].start, default=None)

    def _charge(self, size: int) -> None:
        self.held += size
        change = max(self.held, self._reserved) - self._charged
        self._charged += change
        for quota in self._quotas:
            quota.used += change
