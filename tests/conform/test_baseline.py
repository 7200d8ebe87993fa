"""`--baseline`, with a server that has one fault."""

import json
import sys
from xml.etree import ElementTree

import pytest

from streamsrv.common.errors import ConfigError
from streamsrv.conform.baseline import load_baseline
from tests.support.server import PODS
from tests.support.tools import ROOT
from .support import conform

REPORT = '{"checks": [\n{"name": "a.b", "outcome": "fail"},\n{"name": "a.c", "outcome": "pass"}]}\n'


@pytest.mark.full_size
def test_known_failures_pass_new_ones_fail_and_fixed_ones_are_pointed_out(serve, tmp_path):
    program = [sys.executable, "-m", "tests.conform.broken", "always_tells_of_success"]
    server = serve(f"--pods={PODS}", program=program, cwd=ROOT)
    baseline, junit = tmp_path / "baseline.json", tmp_path / "junit.xml"

    def run(*flags):
        return conform(server.kubeconfig, "--pod=sleeper", "--only=exit.code", *flags)

    report = json.loads(run("--json").stdout)
    report["checks"] += [{"name": name, "outcome": "fail"} for name in ("exit.success", "not.run")]
    baseline.write_text(json.dumps(report))
    done = run(f"--baseline={baseline}", "--only=exit.success", f"--junit={junit}")
    assert done.returncode == 0
    for text in "known  exit.code", "fixed  exit.success", "0 failed, 1 known, 1 fixed":
        assert text in done.stdout
    suite = ElementTree.parse(junit).find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "skipped")] == ["2", "0", "1"]
    assert suite.find("*/skipped").get("message").startswith("known failure: expected")
    assert "now passes" in suite.findtext("*/system-out")

    done = run(f"--baseline={baseline}", "--only=exit.highest-code", "--json")
    changes = [(c["outcome"], c["baseline"]) for c in json.loads(done.stdout)["checks"]]
    assert (done.returncode, changes) == (1, [("fail", "known"), ("fail", "new")])


@pytest.mark.parametrize(
    "data",
    [
        REPORT.encode("utf-8-sig"),
        REPORT.replace("\n", "\r\n").encode("utf-16"),  # as PowerShell redirects it
        f"# Known since the upgrade\n{REPORT}".encode(),
        (REPORT * 2).encode(),
    ],
)
def test_a_baseline_as_users_save_it(tmp_path, data):
    (path := tmp_path / "baseline").write_bytes(data)
    assert load_baseline(path).failures == {"a.b"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "it is empty"), ("<testsuites/>", "Expected `object`"), (REPORT[:40], "line 2")],
)
def test_what_is_no_report_is_refused(tmp_path, text, cause):
    (path := tmp_path / "baseline").write_text(text)
    with pytest.raises(ConfigError, match=f"baseline .* not a report from --json: .*{cause}"):
        load_baseline(path)
