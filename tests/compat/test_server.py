"""Today's server answers, audits, counts and records as a release's did, for its client too."""

import json
import shutil
from itertools import groupby

import pytest

from tests.server.observing import json_lines, play

from . import cases
from .release import RELEASES, differences, output_of

RECORDED = [
    pytest.param(path.parent.name, name, released, id=f"{path.parent.name}: {name}")
    for path in sorted(RELEASES.glob("*/cases.json"))
    for name, released in json.loads(path.read_text()).items()
]


@pytest.mark.parametrize(
    ("release", "name", "released"), RECORDED, indirect=["release"], scope="session"
)
def test_a_case(server, name, released):
    today = cases.observe(name, server)
    assert today["audit"] == released["audit"]
    assert differences(released, today) == []


def test_the_released_client_loads_none_of_todays_code(server, released_code):
    script = """if True:
        import contextlib, importlib.util, sys, streamsrv.cli
        with contextlib.suppress(SystemExit):
            streamsrv.cli.main(sys.argv[1:])
        assert not importlib.util.find_spec("streamsrv.testing")
        for name, module in sys.modules.items():
            if name.startswith("streamsrv"):
                print(module.__file__)"""
    arguments = ["logs", f"--kubeconfig={server.kubeconfig}", "sleeper"]
    log, *files = output_of(*server.client, "-c", script, *arguments).splitlines()
    assert log == "hello"
    assert f"{released_code}/streamsrv/cli/logs.py" in files
    assert all(file.startswith(f"{released_code}/") for file in files)


def test_metric_names_and_labels(release, server):
    released = json.loads((release / "metrics.json").read_text())
    assert differences(released, cases.metric_names(server)) == []


def test_an_audit_log_is_appended_to(release, tmp_path):
    (tmp_path / "server").mkdir()
    old = shutil.copyfile(release / "audit.jsonl", tmp_path / "server/audit.jsonl").read_bytes()
    with cases.AuditedServer(tmp_path / "server", None) as server:
        cases.exec_cannot_start(server)
    assert server.audit_log.read_bytes().startswith(old)
    added = json_lines(server.audit_log)[old.count(b"\n") :]
    assert [line["outcome"] for line in added] == ["started", "failed"]


def test_a_recording_plays_and_todays_is_the_same(release, server):
    def contents(cast):
        header, *events = json_lines(cast)
        assert isinstance(header["timestamp"], int)
        assert all(isinstance(time, float) for time, _, _ in events)
        runs = groupby(events, lambda event: event[1])  # where a read ends is a matter of chance
        merged = [(kind, "".join(text for *_, text in run)) for kind, run in runs]
        return json.dumps(header | {"timestamp": 0}), merged

    old, new = release / "session.cast", cases.record(server)
    assert play(old) == play(new) == "ready é resized typed".encode()
    assert contents(new) == contents(old)
