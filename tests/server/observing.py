import json
import sys
import tempfile
import time
from pathlib import Path

from tests.support.terminal import Terminal
from tests.support.waiting import wait_until


def json_lines(path):
    """The whole lines; the server may be writing another."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]


def play(cast):
    """What the real asciinema shows for a recording."""
    argv = [sys.executable, "-m", "asciinema", "play", "--speed=1000", cast]
    with (
        tempfile.TemporaryDirectory() as home,
        Terminal(argv, env={"ASCIINEMA_CONFIG_HOME": home, "LANG": "C.UTF-8"}) as terminal,
    ):
        assert terminal.finish() == 0, terminal.screen
        return terminal.screen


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
