"""`streamsrv conform-client`, with real clients and with broken ones."""

import os
import sys
from xml.etree import ElementTree

import pytest

from streamsrv.conform.clients.checks import CLIENT_CHECKS
from streamsrv.server.unix.children import process_stat
from tests.streams.targets import FULL_SIZE
from tests.support.tools import ROOT, STREAMSRV, TOOLS, need
from tests.support.waiting import wait_until
from .support import by_outcome, family, run

EXEC = ["exec", "-i", "demo", "--"]
ADAPTERS = ROOT / "examples/adapters"

# A fault from broken_client.py, the check that must fail, and one that must still pass
BROKEN = [
    ("drops_empty_arguments", "request.arguments", "request.streams"),
    ("trusts_any_server", "request.untrusted-server", "request.credentials"),
    ("always_exits_with_0", "refusal.forbidden", "status.success"),
    ("treats_output_as_text", "output.every-byte", "output.empty-frames"),
    ("never_ends_stdin", "stdin.end", "stdin.every-byte"),
    ("sends_empty_pongs", "ping.answered", "ping.among-output"),
    ("keeps_only_the_last_frame_of_the_status", "spdy.split-status", "spdy.ended-by-reset"),
    ("takes_pongs_for_data", "websocket.unasked-pong", "websocket.length-encodings"),
    ("knows_only_success_and_failure", "status.code", "status.no-code"),
    ("always_exits_with_0", "cut.before-status", "cut.output-kept"),
    ("tries_again", "once.after-cut", "status.success"),
]


def outcomes(client, *flags, timeout="60s", **variables):
    flags = "--json", f"--timeout={timeout}", *flags
    env = os.environ | variables
    return by_outcome(run("conform-client", *flags, "--", *client, env=env, cwd=ROOT))


def test_our_client_passes_every_check():
    found = outcomes([*STREAMSRV, *EXEC])
    assert (found["fail"], found["skip"], len(found["pass"])) == ({}, {}, len(CLIENT_CHECKS))


def test_a_busy_checker_reads_all_that_a_client_left_in_its_pipe(installed):
    edit, options = installed
    line = "            require(len(into)"
    edit("conform/clients/trial.py", line, f"            await trio.sleep(0.3)\n{line}")
    flags = "--json", "--only=output.large-frame"
    found = by_outcome(run("conform-client", *flags, "--", *STREAMSRV, *EXEC, **options))
    assert (found["fail"], list(found["pass"])) == ({}, ["output.large-frame"])


@pytest.mark.parametrize(
    ("websockets", "faults"),
    [
        ("false", {"cut.before-status", "cut.in-a-frame"}),
        ("true", {"cut.after-status"}),
    ],
)
@pytest.mark.full_size
def test_kubectl_fails_only_after_a_cut(websockets, faults):
    found = outcomes([need("kubectl"), *EXEC], KUBECTL_REMOTE_COMMAND_WEBSOCKETS=websockets)
    assert set(found["fail"]) >= faults and set(map(family, found["fail"])) == {"cut"}
    assert "saw the exit code 0" in found["fail"]["cut.closed-without-status"]


@pytest.mark.parametrize("adapter", ["official.py", "with_kr8s.py", "official.cjs"])
@pytest.mark.sampled
def test_the_adapters(adapter):
    is_node = adapter.endswith("js")
    program = need("Node.js", TOOLS / "node/bin/node") if is_node else sys.executable
    chosen = ["request.arguments", "output.streams-apart", "status.code", "stdin.end"]
    if FULL_SIZE:
        chosen = [check.name for check in CLIENT_CHECKS if check.level == "required"]
    flags = [f"--only={name}" for name in chosen]
    found = outcomes(
        [program, ADAPTERS / adapter], *flags, NODE_PATH=str(TOOLS / "js/node_modules")
    )
    assert (found["fail"], "status.code" in found["pass"]) == ({}, True)
    assert "stdin.end" in found["skip" if "kr8s" in adapter else "pass"]


def test_every_family_has_a_broken_client():
    assert {family(case[1]) for case in BROKEN} == {family(check.name) for check in CLIENT_CHECKS}


@pytest.mark.parametrize(("fault", "failing", "passing"), BROKEN, ids=[case[1] for case in BROKEN])
@pytest.mark.sampled
def test_a_fault_is_found(fault, failing, passing):
    transport = f"--transport={'spdy' if family(failing) == 'spdy' else 'websocket'}"
    client = [sys.executable, "-m", "tests.conform.broken_client", fault, transport, *EXEC]
    found = outcomes(client, f"--only={failing}", f"--only={passing}", timeout="30s")
    assert (list(found["fail"]), list(found["pass"])) == ([failing], [passing])


@pytest.mark.full_size
def test_a_client_that_hangs_is_killed_with_its_children(tmp_path):
    script = 'kubectl=$1 pids=$2; shift 2; sleep 999 & echo $! >> "$pids"; "$kubectl" "$@"; wait'
    client = ["sh", "-c", script, "sh", need("kubectl"), tmp_path / "pids", *EXEC]
    flags = ["--only=status.code", "--timeout=20s", f"--junit={tmp_path / 'junit.xml'}"]
    done = run("conform-client", *flags, "--", *client)
    assert (done.returncode, "a running client" in done.stdout) == (1, True), done.stderr
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert (suite.get("name"), suite.get("failures")) == ("streamsrv conform-client", "1")
    for pid in (tmp_path / "pids").read_text().split():
        wait_until(lambda pid=pid: not (stat := process_stat(int(pid))) or stat.state == "Z")


@pytest.mark.parametrize(
    ("client", "cause"),
    [
        ([], "after --"),
        (["--", "no-such-client"], "'no-such-client' is not a program"),
        (["--", "sh", "-c", "echo no cluster >&2; exit 1"], "no cluster"),
    ],
)
@pytest.mark.sampled
def test_a_run_that_cannot_begin_says_why(client, cause):
    done = run("conform-client", *client)
    assert (done.returncode, done.stdout, cause in done.stderr) == (2, "", True), done.stderr
