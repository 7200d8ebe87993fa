import random

import pytest

from streamsrv.server.jobs.quotas import LEAST_ALLOWANCE, Quota
from streamsrv.server.jobs.spool import OUTPUTS, Spool


@pytest.mark.parametrize("overflow", ["block", "drop"])
def test_a_spool_keeps_its_bounds_and_blocks_rather_than_lose_unread_output(overflow):
    for seed in range(40):
        chance = random.Random(seed)
        limit, quota = chance.randrange(LEAST_ALLOWANCE, 10**6), Quota(chance.randrange(10**6))
        spool, files = Spool(limit, [quota], overflow), {}
        for _ in range(300):
            stream = chance.choice(OUTPUTS)
            kept = spool.streams[stream]
            if chance.random() < 0.2:
                spool.mark_read(stream, chance.randrange(kept.end + 1))
                continue
            write = spool.plan(stream, chance.randrange(1, 100_000))
            for dropped in write.drops:
                del files[dropped]
            if size := chance.choice([write.size, write.size // 2]):
                files[stream, write.segment] = files.get((stream, write.segment), 0) + size
            spool.commit(write, size)
            assert sum(files.values()) == spool.held
            assert quota.used == max(spool.held, LEAST_ALLOWANCE)
            assert spool.held <= max(LEAST_ALLOWANCE, min(limit, quota.limit))
            if overflow == "drop":
                assert write.size
            else:
                assert all(each.start <= each.read for each in spool.streams.values())
        for stream, kept in spool.streams.items():
            spool.mark_read(stream, kept.end)
        assert spool.plan(OUTPUTS[0], 1).size  # a reader that has caught up always frees room


@pytest.mark.parametrize("first", [1, 4096, 70_001])
def test_a_busy_stream_begins_a_segment_only_as_it_drops_one(first):
    """Only then can the new segment have the dropped one's file."""
    spool, stream = Spool(2**21, [], "drop"), OUTPUTS[0]
    writes = []
    for most in [first, *[2**20] * 100]:
        write = spool.plan(stream, most)
        writes.append((bool(write.drops), write.segment == spool.streams[stream].end))
        spool.commit(write, write.size)
    assert set(writes[20:]) == {(True, True)}


def test_an_extent_ends_with_its_segment():
    spool, stream = Spool(2**21, [], "block"), OUTPUTS[0]
    spool.restore(stream, [100, 200, 300], 350)
    extents = [spool.extent(stream, offset, is_complete=True) for offset in (0, 250, 300)]
    assert [(each.start, each.end, each.is_last) for each in extents] == [
        (100, 200, False),
        (250, 300, False),
        (300, 350, True),
    ]
