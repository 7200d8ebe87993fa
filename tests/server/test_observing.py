"""Metrics, the server's own log, and the variables that stand for flags."""

import json
import os
import re
from datetime import datetime

import pytest
from prometheus_client.parser import text_string_to_metric_families

from streamsrv.cli.serve import command
from tests.support.tools import ROOT
from .wire import V5, Exec, ask, credentials, exec_path

HOSTILE = "evil\n\x1b[2J"


def samples(server):
    families = text_string_to_metric_families(server.request("/metrics").body.decode())
    return {
        (sample.name, *sorted(sample.labels.values())): sample.value
        for family in families
        for sample in family.samples
    }


def test_metrics_count_what_happened_and_hold_no_text_of_a_user(start):
    server = start()
    assert samples(server)["streamsrv_active_sessions", "exec"] == 0
    with Exec(server, "sh", "-c", "cat; echo evil") as session:
        session.echoes(b"12345")
        during = samples(server)
        session.finish()
    with Exec(server, "evil") as session:
        session.status()
    ask(server, "spdy", exec_path("evil", pod="evil"))
    ask(server, "spdy", exec_path("evil"), headers={"X-Stream-Protocol-Version": "evil"})
    ask(server, "h2", "/evil", "EVIL", tls=credentials(server, None))

    assert during["streamsrv_active_sessions", "exec"] == 1
    assert during["streamsrv_bytes_total", "exec", "in"] == 5
    expected = {
        ("streamsrv_active_sessions", "exec"): 0,
        ("streamsrv_sessions_total", "completed", "exec", V5, "websocket"): 1,
        ("streamsrv_sessions_total", "exec", "failed", V5, "websocket"): 1,
        ("streamsrv_bytes_total", "exec", "in"): 5,
        ("streamsrv_bytes_total", "exec", "out"): 10,
        ("streamsrv_session_start_seconds_count", "exec"): 1,
        ("streamsrv_refusals_total", "not_found"): 1,
        ("streamsrv_refusals_total", "forbidden"): 1,
        ("streamsrv_refusals_total", "unauthenticated"): 1,
        ("streamsrv_refusals_total", "too_many_sessions"): 0,
    }
    after = samples(server)
    assert {key: after[key] for key in expected} == expected
    assert after["process_open_fds",] > 0
    assert "evil" not in str(after).lower()


def test_the_metrics_are_those_in_the_manual(server):
    rows = re.findall(r"(?m)^\| `streamsrv_[^|]*", (ROOT / "docs/operations.md").read_text())
    documented = set(re.findall(r"streamsrv_\w+", "".join(rows)))
    served = re.findall(r"(?m)^# TYPE (streamsrv_\w+)", server.request("/metrics").body.decode())
    assert {name for name in served if not name.endswith("_created")} == documented


def fail_loudly(server):
    with Exec(server, HOSTILE) as session:
        session.status()


def test_text_logs_cannot_be_forged(server):
    fail_loudly(server)
    server.wait_for_log("evil")
    (line,) = [line for line in server.log.splitlines() if "evil" in line]
    assert re.match(r"[\d-]{10} [\d:]{8} WARNING exec in default/sleeper by streamsrv-client", line)
    assert "\x1b" not in server.log


def test_json_logs_are_json_from_start_to_end(start):
    server = start("--log-format=json", "--log-level=debug")
    fail_loudly(server)
    server.stop()
    lines = [json.loads(line) for line in server.log.splitlines()]
    assert all(datetime.fromisoformat(line["time"]).tzinfo and line["logger"] for line in lines)
    assert [line["level"] for line in lines if "evil" in line["message"]] == ["warning"]


@pytest.mark.parametrize("option", command.params, ids=lambda option: option.name)
def test_every_flag_has_a_variable(option, monkeypatch):
    def parsed(*args):
        return command.make_context("serve", list(args)).params[option.name]

    (flag,) = option.opts
    other = {"--node-ip": "192.0.2.7", "--workers": "7"}.get(flag, "87654321")
    value = "true" if option.is_flag else getattr(option.type, "choices", [other])[-1]
    default, from_flag = parsed(), parsed(flag, *([] if option.is_flag else [value]))
    monkeypatch.setenv("STREAMSRV_" + flag[2:].replace("-", "_").upper(), value)
    assert parsed() == from_flag != default


def test_variables_configure_a_server_and_flags_win(start):
    variables = {"STREAMSRV_ALLOW_ORIGIN": "https://a.example, https://b.example"}
    server = start(env=os.environ | variables | {"STREAMSRV_LISTEN": "nonsense"})
    for site, status in (("a", 101), ("b", 101), ("c", 403)):
        origin = {"Origin": f"https://{site}.example"}
        assert ask(server, "websocket", exec_path("true"), headers=origin)[0] == status
