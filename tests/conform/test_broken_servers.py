"""Each family of checks detects an injected fault, and a related check still passes."""

import json
import sys

import pytest

from streamsrv.conform.checks import CHECKS
from tests.streams.targets import manifest
from tests.support.tools import ROOT
from .support import SCRATCH, family, outcomes

# A fault from broken.py, the check that must fail, and a related check that must still pass
CASES = [
    ("v4_websocket_has_no_status", "version.exec.v4.websocket", "version.exec.v4.spdy"),
    ("prefers_its_newest_version", "handshake.client-order", "handshake.unknown-offer"),
    ("drops_empty_arguments", "request.arguments", "request.flag-off"),
    ("ignores_spdy_pings", "spdy.ping", "spdy.empty-frame"),
    ("sends_empty_pongs", "websocket.ping", "websocket.unasked-pong"),
    ("translates_line_ends_in_input", "stdin.every-byte", "stdin.eof"),
    ("treats_output_as_text", "output.every-byte", "output.stderr-alone"),
    ("always_tells_of_success", "exit.code", "exit.success"),
    ("swaps_width_and_height", "tty.resize", "tty.exit-code"),
    ("leaves_commands_running", "lifetime.hang-up", "lifetime.last-input"),
    ("attaches_without_stderr", "attach.stderr", "attach.output"),
    ("has_no_half_close", "forward.half-close", "forward.pod-closes"),
    ("sends_the_port_big_endian", "channels.port-prefix", "channels.bad-port"),
    ("ignores_tail_lines", "logs.tail-lines", "logs.lines"),
    ("ignores_label_selectors", "pod.label-selector", "pod.field-selector"),
    ("ignores_sigpipe", "process.signals", "process.descriptors"),
    ("runs_a_job_again", "job.replay", "job.result"),
    ("ignores_variables", "option.env", "option.workdir"),
    ("restarts_lost_jobs", "resumable.never-restarts", "resumable.frames"),
    ("misses_log_rotation", "flood.log-rotation", "logs.follow"),
]


def test_every_family_has_a_broken_server():
    families = {family(check.name) for check in CHECKS} - {"cri"}  # see test_runtimes.py
    assert {family(case[1]) for case in CASES} == families


@pytest.mark.lab  # for busybox
@pytest.mark.parametrize(("fault", "failing", "passing"), CASES, ids=[case[0] for case in CASES])
@pytest.mark.sampled
def test_a_fault_is_found(serve, tmp_path, fault, failing, passing):
    program = [sys.executable, "-m", "tests.conform.broken", fault]
    pods = tmp_path / "pods.json"
    pods.write_text(json.dumps(manifest("sleeper", "exec sleep inf", labels=SCRATCH)))
    server = serve(f"--pods={pods}", program=program, cwd=ROOT)
    only = [f"--only={failing}", f"--only={passing}"]
    timeout = "60s" if family(failing) in ("job", "resumable") else "10s"  # for the holder's start
    found = outcomes(server.kubeconfig, "--pod=sleeper", f"--timeout={timeout}", *only)
    assert (list(found["fail"]), list(found["pass"])) == ([failing], [passing])
    assert "expected" in found["fail"][failing]
