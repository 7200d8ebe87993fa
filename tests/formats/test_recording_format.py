"""A recording of format 1 plays, and the same session is recorded in the same way now.

The header may gain fields.
"""

from itertools import groupby

from tests.server.observing import json_lines, play
from tests.server.wire import Exec
from tests.support.server import PODS
from .stored import FIXTURES

WAIT_FOR_RESIZE = "until [ \"$(stty size)\" = '40 132' ]; do sleep 0.01; done"
SCRIPT = f"stty raw -echo; printf 'ready é '; {WAIT_FOR_RESIZE}; printf 'resized '; head -c 5"


def contents(cast):
    header, *events = json_lines(cast)
    assert isinstance(header["timestamp"], int)
    assert all(isinstance(time, float) for time, _, _ in events)
    runs = groupby(events, lambda event: event[1])  # where a read ends is a matter of chance
    merged = [(kind, "".join(text for *_, text in run)) for kind, run in runs]
    return {**header, "timestamp": 0}.items(), merged


def test_a_stored_recording_plays_and_a_new_one_is_the_same(serve, tmp_path):
    casts = tmp_path / "casts"
    server = serve(f"--pods={PODS}", f"--record-dir={casts}", "--record-input")
    with Exec(server, "sh", "-c", SCRIPT, tty=1) as session:
        session.expect("é ".encode())
        session.resize(132, 40)
        session.expect(b"resized ")
        session.echoes(b"typed")
        assert session.status()["status"] == "Success"
    stored, (new,) = FIXTURES / "recording-1.cast", casts.glob("*.cast")
    assert play(stored) == play(new) == "ready é resized typed".encode()
    (header, events), (stored_header, stored_events) = contents(new), contents(stored)
    assert (all(field in header for field in stored_header), events) == (True, stored_events)
