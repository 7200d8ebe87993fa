"""The `streamsrv conform` command: its reports, exit codes and errors."""

import json
import sys
from xml.etree import ElementTree

import pytest

from streamsrv.conform.checks import CHECKS
from tests.support.server import PODS
from tests.support.tools import ROOT

from .support import conform


def test_every_check_has_a_name_and_a_statement_of_its_own():
    assert len({c.name for c in CHECKS}) == len({c.statement for c in CHECKS}) == len(CHECKS) >= 80
    assert all(check.statement and "\n" not in check.statement for check in CHECKS)


def test_the_report_shows_the_matrix_and_explains_a_failure(serve, tmp_path):
    program = [sys.executable, "-m", "tests.conform.broken", "v4_websocket_has_no_status"]
    server, junit = serve(f"--pods={PODS}", program=program, cwd=ROOT), tmp_path / "junit.xml"
    only = ["--only=version.exec.v4", "--only=request.run"]
    done = conform(server.kubeconfig, "--pod=sleeper", f"--junit={junit}", *only)
    assert done.returncode == 1
    assert "[4/4]" in done.stderr
    for text in "FAIL version.exec.v4.websocket", "expected:", "seen:", "last frames":
        assert text in done.stdout
    assert done.stdout.splitlines()[-3].split()[-3:] == ["pass", "fail", "fail"]
    suite = ElementTree.parse(junit).find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "skipped")] == ["4", "2", "1"]


def test_json_is_all_that_stdout_holds(target):
    done = conform(target.kubeconfig, "--pod=sleeper", "--json", "--only=exit.code")
    check = {"name": "exit.code", "level": "required", "outcome": "pass", "detail": ""}
    assert (done.returncode, json.loads(done.stdout)) == (0, {"checks": [check]})


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--pod=absent"], "absent"),
        (["--pod=sleeper", "-c", "absent"], "it has: main"),
        (["--pod=sleeper", "--only=absent"], "see --list"),
        (["--pod=sleeper", "--junit=/absent/junit.xml"], "/absent/junit.xml"),
        ([], "--pod"),
    ],
)
def test_a_run_that_cannot_begin_says_why(target, flags, cause):
    done = conform(target.kubeconfig, *flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
