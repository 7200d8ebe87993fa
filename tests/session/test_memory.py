"""A worker collects its whole heap seldom, and yet in time."""

import subprocess
import sys

GROW = """
import gc, sys
from streamsrv.server.session.memory import pace_collections
if sys.argv[1] == "paced":
    pace_collections()
before = gc.get_stats()[2]["collections"]
kept = [[] for _ in range(2_000_000)]
print(gc.get_stats()[2]["collections"] - before)
"""


def full_collections(mode):
    return int(subprocess.check_output([sys.executable, "-c", GROW, mode]))


def test_a_growing_heap_is_collected_each_time_that_it_doubles():
    assert 4 <= full_collections("paced") <= 6 < full_collections("plain")
