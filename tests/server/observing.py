import json
import time
from pathlib import Path

from tests.support.waiting import wait_until


def json_lines(path):
    """The whole lines; the server may be writing another."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def settled(measure):
    """The value of `measure()` once it has stopped changing."""
    value, since = None, 0

    def is_steady():
        nonlocal value, since
        if (now := measure()) != value:
            value, since = now, time.monotonic()
        return time.monotonic() - since > 0.3

    wait_until(is_steady)
    return value
