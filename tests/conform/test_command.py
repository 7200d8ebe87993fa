"""The `streamsrv conform` command: its reports, exit codes and errors."""

import json
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from streamsrv.conform.checks import CHECKS
from streamsrv.conform.clients.checks import CLIENT_CHECKS
from tests.support.server import PODS
from tests.support.tools import ROOT, TOOLS
from .support import conform, run


@pytest.mark.parametrize(
    ("command", "checks"), [("conform", CHECKS), ("conform-client", CLIENT_CHECKS)]
)
def test_every_check_has_a_name_a_statement_and_if_required_a_ground(command, checks):
    assert len({c.name for c in checks}) == len({c.statement for c in checks}) == len(checks) > 25
    for check, line in zip(checks, run(command, "--list").stdout.splitlines(), strict=True):
        assert line.split()[:2] == [check.name, check.level]
        assert check.statement and check.statement in line
        assert ("Ground: " in line) == (check.level == "required")


@pytest.mark.lab
def test_each_go_function_that_a_ground_cites_is_in_kubernetes_or_containerd():
    grounds = {part for check in (*CHECKS, *CLIENT_CHECKS) for part in check.ground.split("; ")}
    cited = {part for part in grounds if part and " " not in part}
    programs = [TOOLS / "bin" / name for name in ("kubectl", "kubelet", "kube-apiserver")]
    for program in (*programs, Path(shutil.which("containerd"))):
        code = program.read_bytes()
        start = code.index(b"\0runtime.main\0")  # Go's table of function names is around here
        names = code[max(0, start - 2**20) : start + 2**25].replace(b"(*", b"").replace(b").", b".")
        cited = {name for name in cited if f"/{name}\0".encode() not in names}
    assert cited == set()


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
        (["--pod=sleeper", "--baseline=/absent.json"], "cannot read the baseline /absent.json"),
        ([], "--pod"),
        (["--dialect=cri", "--image=a"], "needs --runtime-endpoint"),
        (["--pod=sleeper", "--image=a"], "need --dialect cri"),
        (["--dialect=cri", "--image=a", "--runtime-endpoint=unix:///absent"], "runtime at /absent"),
    ],
)
@pytest.mark.sampled
def test_a_run_that_cannot_begin_says_why(target, flags, cause):
    done = conform(target.kubeconfig, *flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
