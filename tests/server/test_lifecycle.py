"""Starting, SIGTERM, and starting again after `kill -9`."""

import socket
import subprocess

import pytest

from tests.support.kubectl import Kubectl
from tests.support.tools import STREAMSRV
from tests.support.waiting import wait_until
from .observing import is_alive, json_lines, settled
from .wire import Exec, Http2, connect, dial, exec_path, head, read_response, run_path


def refuses_connections(server):
    try:
        dial(server).close()
    except ConnectionError:
        return True
    return False


def failed_start(state, *flags):
    argv = [*STREAMSRV, "serve", "--listen=127.0.0.1:0", f"--state-dir={state}", *flags]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr, done.stderr
    return done.stderr


def test_sessions_run_on_through_the_grace_but_none_begins(start):
    server = start("--shutdown-grace=1h")
    (pod,) = server.children
    with Exec(server, "cat") as session, connect(server) as kept_alive:
        session.echoes(b"before")
        kept_alive.sendall(head("/healthz"))
        read_response(kept_alive)
        server.process.terminate()
        wait_until(lambda: refuses_connections(server))
        kept_alive.sendall(head(run_path("true"), "POST"))
        assert read_response(kept_alive).body == b"the server is shutting down"
        session.echoes(b"after")
        assert session.finish()["status"] == "Success"
        assert server.process.wait(30) == 0
    assert not is_alive(pod)


def test_after_the_grace_every_client_is_told_of_the_failure(start, tmp_path):
    server = start("--shutdown-grace=300ms", f"--audit-log={tmp_path}/audit")
    with (
        Kubectl(server.kubeconfig) as websocket,
        Kubectl(server.kubeconfig, "spdy") as spdy,
        Http2(server) as client,
    ):
        commands = [
            each.start("exec", "sleeper", "--", "sleep", "999") for each in (websocket, spdy)
        ]
        logs = websocket.start("logs", "-f", "sleeper")
        run = client.request(run_path("sleep 999"), "POST")
        tunnel = client.tunnel(exec_path("sleep", "999"))
        client.flush()
        wait_until(lambda: len(server.children) == 5 and len(json_lines(tmp_path / "audit")) == 5)
        children = server.children
        server.process.terminate()
        for command in commands:
            assert b"the server is shutting down" in command.communicate(timeout=30)[1]
        assert [process.wait(30) for process in (*commands, logs)] == [1, 1, 1]
        assert client.response(run) == (500, b"the server is shutting down")
        client.until(lambda: b"the server is shutting down" in client.bodies[tunnel])
    assert server.process.wait(30) == 0
    assert [line["outcome"] for line in json_lines(tmp_path / "audit")[5:]] == ["failed"] * 5
    assert not any(map(is_alive, children))


@pytest.mark.parametrize("policy", ["hangup", "kill", "keep"])
@pytest.mark.sampled
def test_the_disconnect_policy_applies_at_shutdown(start, tmp_path, policy):
    server = start(f"--on-disconnect={policy}", "--shutdown-grace=0")
    script = f"trap 'echo >{tmp_path}/hung-up; exit' HUP; echo $$; while :; do sleep 1 & wait; done"
    with Exec(server, "sh", "-c", script) as session:
        session.expect(b"\n")
        server.process.terminate()
        assert session.status()["status"] == "Failure"
    assert server.process.wait(30) == 0
    assert (tmp_path / "hung-up").exists() == (policy == "hangup")
    assert not is_alive(int(session.output))  # local pods, and all in them, end with the server


def test_clients_that_read_nothing_do_not_hold_up_shutdown(start):
    server = start("--shutdown-grace=0")
    with Http2(server) as client, connect(server) as sock, dial(server):
        client.h2.increment_flow_control_window(2**30, client.tunnel(exec_path("yes")))
        client.flush()
        sock.sendall(head(run_path("head -c 16000000 /dev/zero"), "POST"))
        wait_until(lambda: server.metric("streamsrv_bytes_total") > 16_000_000)
        settled(lambda: server.metric("streamsrv_bytes_total"))
        server.process.terminate()
        assert server.process.wait(20) == 0


def test_after_kill_9_no_pod_runs_twice(start):
    first = start()
    (old_pod,) = first.children
    kubectl = Kubectl(first.kubeconfig, "spdy")
    first.process.kill()
    first.process.wait()
    second = start(f"--listen=127.0.0.1:{first.port}", folder=first.state.parent)
    assert not is_alive(old_pod)
    assert len(second.children) == 1
    assert kubectl.sh("echo again") == "again\n"


def test_a_second_server_on_one_folder_is_refused(server):
    wait_until(lambda: len(server.children) == 1)
    kubeconfig, (pod,) = server.kubeconfig.read_bytes(), server.children
    assert f"in use by another streamsrv (pid {server.pid})" in failed_start(server.state)
    assert server.kubeconfig.read_bytes() == kubeconfig
    assert is_alive(pod)


def test_a_folder_of_a_later_format_is_left_alone(tmp_path):
    (tmp_path / "format").write_text("2\n")
    (tmp_path / "kubeconfig").write_text("theirs")
    assert "has format '2'" in failed_start(tmp_path)
    assert (tmp_path / "kubeconfig").read_text() == "theirs"


def test_a_port_in_use_is_named_and_no_kubeconfig_says_ready(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert f"{address}: Address already in use" in failed_start(tmp_path, f"--listen={address}")
    assert not (tmp_path / "kubeconfig").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tls-cert=/nonexistent"], "--tls-cert and --tls-key go together"),
        (["--client-ca=/dev/null"], "cannot load the client CA /dev/null"),
        (["--tls-san=a..b"], "'a..b' is not a host name or an address"),
        (["--audit-log=/nonexistent/audit"], "cannot write /nonexistent/audit"),
    ],
)
def test_a_bad_flag_stops_the_start_with_its_cause(tmp_path, flags, cause):
    assert cause in failed_start(tmp_path, *flags)
