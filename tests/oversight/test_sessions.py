"""`streamsrv sessions` against a server on this machine."""

import json
import os
import re
import signal
import subprocess

import pytest
import trio

from streamsrv import Client, Settings, open_server
from streamsrv.server.runtime.local.podfile import load_manifests
from streamsrv.server.runtime.local.runtime import ProcessRuntime
from tests.client.support import Cli
from tests.server.observing import is_alive, json_lines
from tests.support.kubectl import Kubectl
from tests.support.server import PODS, ServerProcess
from tests.support.tools import STREAMSRV
from tests.support.waiting import wait_until

ESCAPES = r"a\033]52;c;aGk=\007b\033[6nc\033P+q\033\\d\302\233e\033[31mf\033cg\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sessions") / ("long" * 30)  # too long for a socket's address
    flags = f"--pods={PODS}", f"--audit-log={folder}/audit.jsonl", f"--record-dir={folder}/casts"
    flags += "--record-input", "--allow-group=devs", "--workers=2", "--on-disconnect=keep"
    with ServerProcess(folder, *flags) as server:
        server.audit_log, server.casts = folder / "audit.jsonl", folder / "casts"
        for name in "alice", "bob":
            argv = ["certs", name, "--group=devs", f"--out={folder}", f"--state-dir={server.state}"]
            subprocess.run([*STREAMSRV, *argv], check=True, capture_output=True)
        yield server


class Operator(Cli):
    def __init__(self, server):
        super().__init__(server.kubeconfig, "sessions", f"--state-dir={server.state}")

    def listed(self):
        return json.loads(self.output("list", "--json"))


@pytest.fixture
def operator(server):
    with Operator(server) as operator:
        yield operator
    wait_until(lambda: not server.metric("streamsrv_active_sessions"))


@pytest.fixture
def alice(server, operator):
    with Kubectl(server.state.parent / "alice.kubeconfig") as kubectl:
        yield kubectl


def start(client, script, *flags):
    """Returns the client's process, and the command's pid."""
    process = client.start("exec", *flags, "sleeper", "--", "sh", "-c", f"echo $$; {script}")
    return process, int(process.stdout.readline())


def test_a_session_is_listed_watched_and_killed(server, operator, alice):
    client, pid = start(
        alice, f"trap '' HUP TERM; while read line; do printf '{ESCAPES}'; done; sleep 999", "-i"
    )
    [session] = wait_until(lambda: [each for each in operator.listed() if each["bytes_out"]])
    assert session.items() >= {"user": "alice", "identity": "certificate", "pod": "sleeper"}.items()
    assert (session["command"][:2], session["age"] > 0) == (["sh", "-c"], True)
    assert re.search(
        rf"{session['id']} +alice +\S+ +default/sleeper +\d+s", operator.output("list")
    )

    watcher = operator.start("watch", session["id"])
    wait_until(lambda: json_lines(server.audit_log)[-1]["verb"] == "watch-session")
    wait_until(lambda: operator.listed())  # the server has by now passed the earlier call on
    client.stdin.write(b"\n")
    client.stdin.flush()
    assert watcher.stdout.readline() == b"abcdefg\n"

    assert session["id"] in operator.output("kill", session["id"])
    assert (client.wait(30), watcher.wait(30)) == (1, 0)
    assert b"an operator has killed it" in client.stderr.read()
    wait_until(lambda: not is_alive(pid))
    *acts, end = json_lines(server.audit_log)[-3:]
    assert [(each["verb"], each["session"], each["user"][:5]) for each in acts] == [
        (verb, session["id"], "unix:") for verb in ("watch-session", "kill-session")
    ]
    assert (end["id"], end["outcome"]) == (session["id"], "failed")
    for verb in "kill", "watch":
        assert "no open session" in operator.error(verb, session["id"])
    assert (server.state / "admin.sock").stat().st_mode & 0o777 == 0o600


def test_all_of_a_users_sessions_and_jobs_are_killed_and_stay_so(server, operator, alice):
    folder = server.state.parent
    with Cli(folder / "alice.kubeconfig") as cli, Kubectl(folder / "bob.kubeconfig") as bob:
        resuming, job = start(cli, "exec sleep 999", "--reconnect=5m", "--job=hers")
        other, _ = start(bob, "cat", "-i")
        forward = alice.start("port-forward", "sleeper", ":9")
        forward.stdout.readline()
        denied = bob.run("exec", "sleeper", "--", "streamsrv:attach", "hers")
        assert (denied.returncode, b"belongs to alice" in denied.stderr) == (1, True)
        [tunnel] = [each for each in operator.listed() if each["verb"] == "portforward"]
        assert "no command to watch" in operator.error("watch", tunnel["id"])

        assert operator.output("kill", "--user=alice").count("ended") == 3
        assert (resuming.wait(30), forward.wait(30)) == (1, 1)
        assert b"an operator has killed it" in resuming.stderr.read()
        assert not is_alive(job)
        assert [each["user"] for each in operator.listed()] == ["bob"]
        assert other.communicate(b"alive")[0] == b"alive"


def test_killing_a_resumable_session_is_final_and_leaves_its_job(server, operator):
    with Cli(server.kubeconfig) as cli:
        client, pid = start(
            cli, "while sleep 0.1; do echo tick; done", "--reconnect=5m", "--job=on"
        )
        ids = {each["verb"]: each["id"] for each in operator.listed()}
        operator.output("kill", ids["exec"])
        assert (client.wait(30), is_alive(pid)) == (1, True)
        assert operator.start("watch", ids["job"]).stdout.readline() == b"tick\n"
        wait_until(lambda: operator.listed()[0]["bytes_out"])
        operator.output("kill", ids["job"])
        assert "an operator has killed it" in cli.error("job", "wait", "sleeper", "on")


def test_a_slow_watcher_holds_up_nobody_and_is_told_of_the_gap(server, operator, alice):
    client, _ = start(
        alice, "read go; echo first; read go; head -c 30000000 /dev/zero | tr '\\0' x", "-i"
    )
    [session] = operator.listed()
    watcher = operator.start("watch", session["id"])
    wait_until(lambda: json_lines(server.audit_log)[-1]["verb"] == "watch-session")
    wait_until(lambda: operator.listed())
    os.write(client.stdin.fileno(), b"\n")
    assert watcher.stdout.readline() == b"first\n"
    watcher.send_signal(signal.SIGSTOP)
    assert len(client.communicate(b"\n", 60)[0]) == 30_000_006
    watcher.send_signal(signal.SIGCONT)
    seen = watcher.communicate(timeout=30)[0]
    assert seen.count(b"x") + sum(map(int, re.findall(rb"missed (\d+) bytes", seen))) == 30_000_000
    assert seen.count(b"x") < 10_000_000


def test_a_piped_script_is_found_and_read(server, operator, alice):
    alice.run("exec", "-i", "sleeper", "--", "sh", input=b"echo $((1000 + 337))\nrm no-such-x\n")
    for text in "rm no-such-x", "1337":
        [found] = json.loads(operator.output("search", "--json", "--user=alice", f"--text={text}"))
    assert (found["command"], found["outcome"], found["exit_code"]) == (["sh"], "completed", 1)
    assert found["id"] in operator.output("search", "--pod=default/sleeper", "--since=1h")
    assert operator.output("search", "--json", "--user=bob", "--text=1337") == "[]\n"
    lines = operator.output("replay", found["id"]).splitlines()
    assert lines[:2] == ["stdin> echo $((1000 + 337))", "stdin> rm no-such-x"]
    out, err = sorted(lines[2:])  # stdout and stderr have no order
    assert out == "1337" and "no-such-x" in err
    for wrong in "../audit", found["id"][::-1]:
        assert "no recording" in operator.error("replay", wrong)
    assert "neither a duration" in operator.error("search", "--since=yesterday")


def test_a_replay_cannot_drive_the_terminal(server, operator, alice):
    assert alice.on_terminal("exec", "-it", "sleeper", "--", "printf", ESCAPES).finish() == 0
    session_id = json_lines(server.audit_log)[-1]["id"]
    terminal = operator.on_terminal("replay", session_id)
    assert (terminal.finish(), terminal.screen.strip()) == (0, b"abcdefg")
    assert operator.output("replay", session_id) == "abcdefg\n"


def test_a_copy_is_named_and_its_recording_is_small(server, operator, tmp_path):
    (tmp_path / "file").write_bytes(os.urandom(5_000_000))
    with Cli(server.kubeconfig) as cli:
        cli.output("cp", tmp_path / "file", f"sleeper:{tmp_path}/copy")
        line = json_lines(server.audit_log)[-1]
        cli.output("cp", f"sleeper:{tmp_path}/copy", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == (tmp_path / "file").read_bytes()
    assert line["command"][:5] == ["sh", "-c", "[streamsrv cp: upload]", "sh", f"{tmp_path}/copy"]
    assert all(len(json.dumps(each["command"])) < 400 for each in json_lines(server.audit_log)[-6:])
    assert (server.casts / f"{line['id']}.cast").stat().st_size < 2**19
    assert "[streamsrv: stdin was cut after 65536 bytes]" in operator.output("replay", line["id"])


def test_the_audit_log_can_be_stdout(serve, tmp_path):
    server = serve(f"--pods={PODS}", "--audit-log=-", stdout=subprocess.PIPE, cwd=tmp_path)
    Kubectl(server.kubeconfig).sh("true")
    with Operator(server) as operator:
        assert "no file as its --audit-log" in operator.error("search")
    server.stop()
    with server.process.stdout as stdout:
        assert [json.loads(line)["outcome"] for line in stdout] == ["started", "completed"]
    assert not (tmp_path / "-").exists()
    with Operator(server) as operator:
        assert "no server answers" in operator.error("list")


async def test_an_embedded_server_answers_too(tmp_path):
    runtime = ProcessRuntime(tmp_path, load_manifests(PODS))
    argv = [*STREAMSRV, "sessions", "kill", "--user=streamsrv-client", f"--state-dir={tmp_path}"]
    async with (
        open_server(runtime, Settings(listen="127.0.0.1:0", state_dir=tmp_path)) as server,
        Client(server.kubeconfig).exec("sleeper", ["sleep", "999"]),
    ):
        assert b"ended" in (await trio.run_process(argv, capture_stdout=True)).stdout
