"""The long waits of node mode, on the mock clock."""

import pytest
import trio

from streamsrv.common.errors import Refused, Unavailable
from streamsrv.server.cluster.backoff import Backoff
from streamsrv.server.cluster.certificates import NodeCertificate
from streamsrv.server.cluster.watch import PodWatch


async def pause(backoff):
    began = trio.current_time()
    await backoff.wait("away")
    return trio.current_time() - began


async def test_backoff_doubles_up_to_its_limit_and_starts_over_after_two_quiet_minutes(
    autojump_clock,
):
    backoff = Backoff("test")
    delays = [0.8, 1.6, 3.2, 6.4, 12.8, 25.6, *[30] * 200]
    factors = [await pause(backoff) / delay for delay in delays]
    assert 1 <= min(factors) < 1.25 and 1.75 < max(factors) <= 2
    await trio.sleep(119)
    assert await pause(backoff) >= 30
    await trio.sleep(121)
    assert await pause(backoff) <= 1.6


@pytest.mark.parametrize(
    "error", [Unavailable("away"), Refused(410, "old"), Refused(429, "busy"), Refused(504, "late")]
)
async def test_a_request_that_is_unsigned_after_15_minutes_is_made_anew(
    autojump_clock, tmp_path, caplog, error
):
    created = []

    class NeverSigns:
        async def create(self, path, body):
            created.append(trio.current_time())
            return {"metadata": {"name": "csr-a"}}

        async def watch(self, path, query, seconds, handle):
            await trio.sleep(seconds)
            raise error  # which is no reason for another request

    with trio.move_on_after(20 * 60):
        await NodeCertificate(tmp_path, "node").obtain(NeverSigns)
    assert created == [0, pytest.approx(15 * 60 + 2, abs=0.2)]
    assert "csr-a was not signed within 15 minutes" in caplog.text


@pytest.mark.parametrize(
    ("error", "lists"),
    [(None, 1), (Unavailable("away"), 1), (Refused(429, "busy"), 1), (Refused(410, "old"), 3)],
)
async def test_a_failing_pod_watch_backs_off_and_lists_only_when_refused(
    autojump_clock, error, lists
):
    calls = []

    class Failing:
        async def get(self, path, query):
            calls.append("list")
            return {"metadata": {"resourceVersion": "7"}, "items": []}

        async def watch(self, path, query, seconds, handle):
            calls.append("watch")
            await trio.sleep(0.01)
            if error:
                raise error

    class NoWorkers:
        def replace(self, pods):
            pass

    # The third try comes within 1.6 + 3.2 seconds, and the fourth not before 0.8 + 1.6 + 3.2.
    with trio.move_on_after(5):
        await PodWatch(Failing(), "node", NoWorkers()).run()
    assert (calls.count("list"), calls.count("watch")) == (lists, 3)
