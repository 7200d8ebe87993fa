"""An audit log with lines of format 1 is appended to, and new lines have all their fields."""

import shutil

from tests.server.observing import json_lines
from tests.server.wire import Exec, ask
from tests.support.server import PODS
from tests.support.waiting import wait_until
from .stored import FIXTURES

STORED = FIXTURES / "audit-1.jsonl"
VARYING = {"time", "peer", "id", "duration"}


def test_a_stored_log_is_kept_and_continued_in_its_format(serve, tmp_path):
    log = shutil.copyfile(STORED, tmp_path / "audit.jsonl")
    server = serve(f"--pods={PODS}", f"--audit-log={log}")
    stored = json_lines(STORED)
    with Exec(server, "no-such-program") as session:
        session.status()
    wait_until(lambda: len(json_lines(log)) == len(stored) + 2)
    ask(server, "spdy", "/api/v1/namespaces/default/pods/gone/attach?stdout=true")
    wait_until(lambda: len(json_lines(log)) == len(stored) + 3)

    assert log.read_bytes().startswith(STORED.read_bytes())
    # The stored log ends with the lines of the same two requests.
    for old, new in zip(stored[-3:], json_lines(log)[-3:], strict=True):
        for field, value in old.items():
            assert type(new[field]) is type(value), field
            assert field in VARYING or new[field] == value, field
