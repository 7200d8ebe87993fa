import random

import pytest

from streamsrv.jobs.spool import LEAST_ALLOWANCE, OUTPUTS, Quota, Spool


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
            assert sum(files.values()) == spool.held == quota.used
            assert spool.held <= max(LEAST_ALLOWANCE, min(limit, quota.limit))
            if overflow == "drop":
                assert write.size
            else:
                assert all(each.start <= each.read for each in spool.streams.values())
        for stream, kept in spool.streams.items():
            spool.mark_read(stream, kept.end)
        assert spool.plan(OUTPUTS[0], 1).size  # a reader that has caught up always frees room
