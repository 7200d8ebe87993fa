"""A node boots without /opt/streamsrv, gets it back, and meets faults. The checks run in order."""

import json
import os
import signal
import subprocess
from glob import glob
from pathlib import Path

import pytest

from . import kubelet
from .kubelet import Shell, who_serves
from .node import containers, fails, is_running, journal, main_pid, metric, sh, show, wait_until
from .operating import (  # noqa: F401
    AUDIT_LOG,
    BUNDLE,
    PROOF_TIMEOUT,
    alarms,
    create_and_delete_a_pod,
    events,
    in_namespaces,
    no_service_restarts,
    seconds_until_exec,
    unharmed,
    wait_for_node,
    wait_for_streamsrv,
    wait_until_served_by,
)

CURRENT = Path("/opt/streamsrv/current")


@pytest.fixture(scope="module")
def pods():
    wait_for_node()
    kubelet.wait_for_pods()
    kubelet.wait_for_exec()
    return containers()


@pytest.fixture
def hide():
    """Move a file of the bundle away. Returns a function that puts it back."""

    def hide(pattern):
        [path] = CURRENT.glob(pattern)
        path.rename(hidden := path.with_name("hidden"))
        return lambda: hidden.rename(path)

    return hide


def start_sleep():
    """Start a command that has no terminal and reads no input, so that only a signal ends it."""
    shell = Shell(tty=False)
    shell.type("exec sleep 9999")
    wait_until(lambda: sh(f"ps -o comm= {shell.pid}") == "sleep")
    return shell


def audited_outcomes():
    return [json.loads(line)["outcome"] for line in AUDIT_LOG.read_text().splitlines()]


def test_the_host_alone_has_led_the_kubelet_to_its_runtime():
    # A kubelet exits if its runtime's socket does not answer.
    assert (show("NRestarts", "kubelet"), who_serves()) == ("0", "containerd.service")
    assert "NOT AUDITED" in sh("journalctl --boot --priority crit")
    assert "the kubelet is bypassing streamsrv" in fails(f"{BUNDLE} status")
    create_and_delete_a_pod()
    wait_until(lambda: events("StreamsrvBypassed"))


def test_streamsrv_takes_over_again_with_no_restart_of_the_kubelet():
    before = main_pid("kubelet")
    sh("kubectl label node vm streamsrv/revision-")  # which has the agent install again
    wait_for_streamsrv()
    wait_until(lambda: "streamsrv/revision" in sh("kubectl get node vm --show-labels"))
    assert main_pid("kubelet") == before
    assert show("ActiveState", "streamsrv-bypass") == "inactive"


@in_namespaces
def test_a_reload_of_broken_code_fails_as_a_command(no_service_restarts, hide):  # noqa: F811
    old = Shell()
    restore = hide("python/lib/*/site-packages/hypercorn")
    fails("systemctl reload streamsrv")
    restore()
    assert "No module named 'hypercorn'" in journal()
    new = Shell()
    assert new.parent == old.parent
    old.exit()
    new.exit()


@in_namespaces
def test_a_killed_worker_is_replaced(no_service_restarts):  # noqa: F811
    shell = start_sleep()
    ready = journal().count(" is ready")
    os.kill(shell.parent, signal.SIGKILL)
    assert shell.finish() != "Success"
    wait_until(lambda: not is_running(shell.pid))
    wait_until(lambda: journal().count(" is ready") > ready)
    assert who_serves() == "streamsrv.service"
    assert metric("streamsrv_worker_restarts_total") == 1


def test_a_killed_main_process_is_restarted():
    shell, pid = start_sleep(), main_pid()
    failed = audited_outcomes().count("failed")
    os.kill(pid, signal.SIGKILL)
    assert shell.finish() == "Failure"
    wait_for_streamsrv(pid)
    wait_until(lambda: not is_running(shell.parent) and not is_running(shell.pid))
    assert audited_outcomes().count("failed") > failed


@in_namespaces
def test_what_outlives_its_exec_survives_a_restart_that_bypasses_nothing():
    shell, pid, before = Shell(tty=False), main_pid(), alarms()
    shell.type("setsid sh -c 'while echo tick; do touch /tmp/alive; sleep 1; done' & exit")
    wait_until(lambda: not is_running(shell.pid))
    shell.socket.shutdown()
    wait_until(lambda: sh("pgrep --full '[s]inkprocess' || true"))
    sh("systemctl restart streamsrv")
    wait_for_streamsrv(pid)
    for _ in range(2):
        kubelet.run("plain", "rm /tmp/alive; until [ -e /tmp/alive ]; do sleep 0.1; done")
    sh("pkill --full '[w]hile echo tick'")
    assert alarms() == before


@in_namespaces
@pytest.mark.parametrize("ending", ["stop", "kill --kill-whom main --signal KILL"])
def test_a_broken_python_is_bypassed_within_ten_seconds(hide, ending):
    before, restore = alarms(), hide("python/bin/python3")
    sh(f"systemctl {ending} streamsrv")
    assert seconds_until_exec() < 10
    assert (who_serves(), alarms()) == ("containerd.service", before + 1)
    if ending == "stop":
        assert "repair 1 of the files" in sh(f"{BUNDLE} install")
    restore()
    wait_for_streamsrv()


@in_namespaces
def test_a_crash_loop_leaves_the_kubelet_its_runtime():
    for _ in range(4):
        wait_until(lambda: show("ActiveState") == "active")
        os.kill(main_pid(), signal.SIGKILL)
        assert seconds_until_exec() < 10
    wait_for_streamsrv()


@in_namespaces
def test_the_watchdog_ends_a_frozen_main_process():
    assert "Watchdog timeout" not in journal()
    shell, pid = start_sleep(), main_pid()
    os.kill(pid, signal.SIGSTOP)
    assert shell.finish() != "Success"
    wait_for_streamsrv(pid)
    wait_until(lambda: not is_running(shell.pid))
    assert "Watchdog timeout" in journal()


@in_namespaces
def test_a_shell_outlives_a_restart_of_containerd(no_service_restarts):  # noqa: F811
    shell = Shell()
    sh("systemctl restart containerd")
    assert shell.answers()
    shell.exit()
    kubelet.wait_for_exec()
    assert who_serves() == "streamsrv.service"
    create_and_delete_a_pod()


def test_an_installer_is_killed_just_before_a_reboot():
    argv = [*glob(BUNDLE), "install", f"--timeout={PROOF_TIMEOUT}s", "--", "--max-jobs=77"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as installer:
        assert any(line.startswith("Proving") for line in installer.stdout)
        installer.kill()
    assert "--max-jobs=77" in sh("systemctl cat streamsrv; sync")
