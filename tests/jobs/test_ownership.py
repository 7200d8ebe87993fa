"""The table of ownership, driven by clients that race, lie, are cut and see the holder restart.

Each task is a generator, and each `yield` lets any other go first, as a call to the holder does.
"""

import random
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime

import msgspec

from streamsrv.common.errors import StreamError
from streamsrv.server.jobs.calls import InputState, JobStatus, Scope
from streamsrv.server.jobs.ownership import Ownership, Seat, Wish
from streamsrv.server.jobs.quotas import LEAST_ALLOWANCE
from streamsrv.server.jobs.spool import OUTPUTS, Spool

CODE = 7


class Holder:
    """A job whose command writes `sizes`, and reads to EOF or only `reads` bytes."""

    def __init__(self, chance):
        self.chance = chance
        self.sizes = {stream: chance.choice([0, 100, 50_000, 300_000]) for stream in OUTPUTS}
        self.reads = chance.choice([None, None, chance.randrange(20)])
        overflow = chance.choice(["block", "block", "block", "drop"])
        self.record = JobStatus(
            **dict.fromkeys(["id", "name", "user", "started_by", "command_digest"], "x"),
            scope=Scope("", "", "", ""),
            command=[],
            stdin=True,
            tty=False,
            overflow=overflow,
            lease=0,
            started=datetime.now(UTC),
            input=InputState(),
        )
        self.spool = Spool(LEAST_ALLOWANCE, [], overflow)
        self.ownership = Ownership(self.spool, self.record.input_state)
        self.read, self.pipe = bytearray(), bytearray()
        self.was_full = False

    @property
    def status(self):
        out, err = self.spool.streams.values()
        return msgspec.structs.replace(
            self.record,
            input=self.ownership.input,
            stdout_bytes=out.end,
            stderr_bytes=err.end,
            stdout_start=out.start,
            stderr_start=err.start,
        )

    def take(self, size):
        data = bytes(self.pipe[:size])
        del self.pipe[:size]
        self.read += data
        self.ownership.take(data)

    def run(self):
        while self.record.state == "running":
            if self.ownership.input.phase == "open":
                self.take(self.chance.randrange(8))
            if self.reads is not None and len(self.read) >= self.reads:
                self.ownership.stop_input("closed")
            left = {kind: size - self.spool.streams[kind].end for kind, size in self.sizes.items()}
            if left[stream := self.chance.choice(OUTPUTS)]:
                write = self.spool.plan(stream, min(left[stream], 30_000))
                self.spool.commit(write, write.size)
                self.was_full |= not write.size
            elif not any(left.values()) and self.ownership.input.phase != "open":
                self.record = msgspec.structs.replace(self.status, state="exited", exit_code=CODE)
            yield

    def restart(self):
        """All is lost but the files, so a job that was running has failed."""
        self.record = msgspec.json.decode(msgspec.json.encode(self.record), type=JobStatus)
        if self.record.state == "running":
            self.record = msgspec.structs.replace(self.record, state="failed")
        self.ownership = Ownership(self.spool, self.record.input_state)
        self.ownership.stop_input("closed")


class Caller:
    """One client, with a seat for each of its connections. It does what a job's handle does."""

    def __init__(self, holder, wish, data=b"", *, resumes=False):
        self.holder, self.wish, self.data, self.resumes = holder, wish, data, resumes
        self.chance = holder.chance
        self.received = dict.fromkeys(wish.offsets, 0)
        self.result = None
        self.has_changed_the_job = False
        # Whether the job had taken something else before this client came
        self.is_wrong = wish.input == "repeat" and not data.startswith(holder.read)
        self.acknowledged = 0, None
        self.connect()

    def connect(self):
        self.tasks = []
        try:
            self.seat = seat = Seat(self.wish, self.holder.status)
        except StreamError as error:
            self.result = error
            return
        self.tasks = [self.wait(seat), *(self.read(seat, stream) for stream in seat.offsets)]
        if self.wish.input:
            self.tasks += [self.write(seat), self.follow(seat)]

    def cut(self):
        if not self.resumes:
            self.result, self.tasks = "cut", []
            return
        offset, checksum = self.acknowledged
        resuming = {"is_resuming": True, "input_offset": offset, "input_checksum": checksum}
        self.wish = replace(self.wish, offsets=dict(self.seat.offsets), **resuming)
        self.connect()

    def step(self):
        try:
            next(self.chance.choice(self.tasks), None)
        except StreamError as error:
            self.result = error
        if self.result is not None:
            self.tasks = []
        elif self.chance.random() < 0.5:
            self.acknowledged = self.seat.confirmed
            self.check_acknowledged()

    def check_acknowledged(self):
        state, size = self.holder.ownership.input, self.acknowledged[0]
        if self.seat.known.phase == "closed" or self.holder.record.state == "failed":
            return  # the command has stopped reading
        if self.wish.input == "append":
            if state.writer == self.wish.client:
                assert self.holder.read[state.writer_start :].startswith(self.data[:size])
        elif self.seat.turn is not None or size == len(self.holder.read) == self.seat.known.taken:
            assert self.holder.read.startswith(self.data[:size])

    def read(self, seat, stream):
        while True:
            before = self.holder.spool.streams[stream].read
            self.holder.ownership.free(seat.claim, stream, seat.offsets[stream])
            self.has_changed_the_job |= self.holder.spool.streams[stream].read != before
            extent = self.holder.spool.extent(stream, seat.offsets[stream], is_complete=False)
            yield
            seat.skip_to(stream, extent.start)
            if extent.start >= self.holder.spool.streams[stream].start:  # its file is still there
                self.received[stream] += extent.end - extent.start
                seat.offsets[stream] = extent.end

    def take_over(self, seat):
        yield
        if is_allowed := self.holder.ownership.take_over(seat.claim):
            self.holder.pipe.clear()
            self.has_changed_the_job = True
        state = self.holder.ownership.input
        yield
        if is_allowed:
            seat.begin_turn(state)
        else:
            seat.learn(state)

    def write(self, seat):
        if seat.takes_over_at_once:
            yield from self.take_over(seat)
        while seat.offset < len(self.data):
            rest = memoryview(self.data)[seat.offset :][: self.chance.randrange(1, 9)]
            while rest := rest[seat.skip_known(rest) :]:
                if seat.turn is None:
                    yield from self.take_over(seat)
                    continue
                seat.offset += len(rest)
                if self.holder.ownership.is_writing(seat.turn):
                    self.holder.pipe += rest
                break
            yield
        seat.reach_end()
        while seat.known.phase == "open" and seat.turn is None:
            yield from self.take_over(seat)
        yield
        if self.holder.ownership.is_writing(seat.turn):
            self.holder.take(len(self.holder.pipe))
            self.holder.ownership.stop_input("ended")

    def follow(self, seat):
        while True:
            is_following, state = seat.turn is not None, self.holder.ownership.input
            yield
            if is_following:
                seat.learn(state)

    def wait(self, seat):
        while (status := self.holder.status).state == "running":
            yield
        while (code := seat.exit_code(status)) is None:
            yield
        self.result = code


def new_caller(holder, data, number):
    chance, client = holder.chance, f"client {number}"
    kinds = ["retry", "retry", "wrong", "wrong", "watcher", "watcher", "reader", "append"]
    kind = chance.choice(kinds) if number else "retry"
    offsets = dict.fromkeys(OUTPUTS, 0)
    if kind == "watcher":
        return Caller(holder, Wish(client=client, offsets=offsets))
    if kind == "wrong":
        at = chance.randrange(len(data) + 1)
        data = chance.choice([data[:at], data[:at] + b"\xff" + data[at + 1 :], data + b"more"])
    wish = Wish(
        client=client,
        is_owner=True,
        offsets=offsets,
        overflow=chance.choice([None, None, holder.record.overflow]),
        input={"reader": None, "append": "append"}.get(kind, "repeat"),
    )
    return Caller(holder, wish, data, resumes=chance.random() < 0.4)


def check_success(holder, caller):
    wish, state = caller.wish, holder.ownership.input
    assert holder.record.state == "exited"
    if (wish.overflow if wish.is_owner else holder.record.overflow) != "drop":
        assert caller.received == holder.sizes
    if wish.input:
        own = holder.read[state.writer_start :] if wish.input == "append" else holder.read
        assert caller.data == own if state.phase == "ended" else caller.data.startswith(own)


def play(seed, *, is_alone=False):
    """Returns the job's holder and its callers, once each has a result or all are stuck."""
    chance = random.Random(seed)
    holder, data = Holder(chance), chance.randbytes(chance.randrange(40))
    command, callers = holder.run(), [new_caller(holder, data, 0)]
    callers[0].resumes |= is_alone
    for step in range(20_000 if is_alone else 2500):
        active = [caller for caller in callers if caller.tasks]
        if not active and (is_alone or len(callers) > 5):
            break
        roll = chance.random()
        if not is_alone and len(callers) <= 5 and (roll < 0.02 or not active):
            callers.append(new_caller(holder, data, len(callers)))
        elif roll < 0.025 and step < 1000 and active:
            chance.choice(active).cut()
        elif roll < 0.0255 and (holder.record.state == "exited" or not is_alone):
            holder.restart()
        elif roll < 0.15:
            next(command, None)
        else:
            chance.choice(active).step()
    return holder, callers


def test_whoever_is_told_the_code_has_had_every_byte_and_sent_the_jobs_own_input():
    seen = Counter()
    for seed in range(600):
        holder, callers = play(seed)
        seen["full"] += holder.was_full
        for caller in callers:
            if caller.result == CODE:
                check_success(holder, caller)
            if caller.is_wrong or not caller.wish.is_owner:
                assert not caller.has_changed_the_job or holder.record.state == "failed", seed
            causes = "no longer kept", "another input", "taken over", "has ended", "has failed"
            seen.update(cause for cause in causes if cause in str(caller.result))
            seen["success"] += caller.result == CODE
    assert len(seen) == 7 and min(seen.values()) >= 20, seen


def test_an_owner_that_nobody_disturbs_gets_the_code_through_any_cuts():
    for seed in range(200):
        holder, (owner,) = play(seed, is_alone=True)
        if holder.record.overflow == "block" or owner.wish.overflow:
            assert owner.result == CODE, seed
            check_success(holder, owner)
