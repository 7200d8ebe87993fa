"""A node boots with streamsrv, which is upgraded, broken and removed. The checks run in order."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from . import kubelet
from .kubelet import Shell, who_serves
from .node import (
    CHECKOUT,
    containers,
    is_running,
    journal,
    main_pid,
    metric,
    sh,
    show,
    steps,
    wait_until,
)

INSTALL, RELOAD, READ_LOG = steps("Upgrading")
[RESTART] = steps("Restarting")
SWITCH_KUBELET, REMOVE = steps("Removing")
# The "new version": each process that loads it leaves a file named after its pid.
NEW_CODE = "\nimport os\nopen(f'/run/upgraded-{os.getpid()}', 'w').close()\n"


@pytest.fixture(scope="module")
def pods():
    kubelet.wait_for_pods()
    kubelet.wait_for_exec()
    return containers()


@pytest.fixture(autouse=True)
def no_pod_restarts(pods):
    yield
    assert containers() == pods


@pytest.fixture
def no_service_restarts():
    before = main_pid(), main_pid("kubelet")
    yield
    assert (main_pid(), main_pid("kubelet")) == before


@pytest.fixture
def broken_code():
    [path] = Path("/opt/streamsrv").glob("lib/*/site-packages/streamsrv/__init__.py")
    code = path.read_text()
    path.write_text("raise RuntimeError('broken on purpose')")
    yield lambda: path.write_text(code)
    path.write_text(code)


def reload(outcome):
    before = journal().count(outcome)
    sh(RELOAD)
    wait_until(lambda: journal().count(outcome) > before)
    wait_until(lambda: show("ActiveState") == "active")
    assert outcome in sh(READ_LOG)


def wait_for_restart(old_pid):
    wait_until(lambda: main_pid() not in (old_pid, 0) and show("ActiveState") == "active")
    kubelet.wait_for_exec()
    assert who_serves() == "streamsrv.service"


def start_sleep():
    """Start a command that has no terminal and reads no input, so that only a signal ends it."""
    shell = Shell(tty=False)
    shell.type("exec sleep 9999")
    wait_until(lambda: sh(f"ps -o comm= {shell.pid}") == "sleep")
    return shell


def audited_outcomes():
    lines = Path("/var/log/streamsrv-audit.jsonl").read_text().splitlines()
    return [json.loads(line)["outcome"] for line in lines]


def create_and_delete_a_pod():
    before = containers()
    kubelet.add_pod("new")
    kubelet.wait_for_pods()
    assert kubelet.run("new", "hostname") == "new-vm\n"
    kubelet.remove_pod("new")
    wait_until(lambda: containers() == before)


def test_the_boot_is_in_order():
    def times(unit):
        names = "InactiveExitTimestampMonotonic", "ActiveEnterTimestampMonotonic"
        return [int(show(name, unit)) for name in names]

    moments = [*times("containerd"), *times("streamsrv"), *times("kubelet")]
    assert moments == sorted(moments)
    # A kubelet exits if its runtime's socket does not answer, so a false READY=1 would show here.
    assert show("NRestarts", "kubelet") == show("NRestarts") == "0"
    assert who_serves() == "streamsrv.service"


def test_an_upgrade_keeps_a_shell_open(no_service_restarts):
    old = Shell()
    with (CHECKOUT / "streamsrv/__init__.py").open("a") as source:
        source.write(NEW_CODE)
    sh(INSTALL)
    reload("reloaded")
    new = Shell()
    assert Path(f"/run/upgraded-{new.parent}").exists()
    assert not Path(f"/run/upgraded-{old.parent}").exists()
    assert old.answers()
    old.exit()
    wait_until(lambda: not is_running(old.parent))
    new.exit()
    assert metric("streamsrv_cri_fallbacks_total") == 0


def test_a_reload_with_broken_code_changes_nothing(no_service_restarts, broken_code):
    old = Shell()
    reload("cannot reload")
    assert "broken on purpose" in journal()
    new = Shell()
    assert new.parent == old.parent
    old.exit()
    new.exit()


def test_a_killed_worker_is_replaced(no_service_restarts):
    shell = start_sleep()
    ready = journal().count(" is ready")
    os.kill(shell.parent, signal.SIGKILL)
    assert shell.finish() != "Success"
    wait_until(lambda: not is_running(shell.pid))
    wait_until(lambda: journal().count(" is ready") > ready)
    assert who_serves() == "streamsrv.service"
    assert metric("streamsrv_worker_restarts_total") == 1


def test_containerd_serves_while_no_worker_can_start(no_service_restarts, broken_code):
    shell = Shell()
    os.kill(shell.parent, signal.SIGKILL)
    assert shell.finish() != "Success"
    assert who_serves() == "containerd.service"
    create_and_delete_a_pod()
    ready = journal().count(" is ready")
    broken_code()
    wait_until(lambda: journal().count(" is ready") > ready)
    assert who_serves() == "streamsrv.service"
    assert metric("streamsrv_cri_fallbacks_total") >= 2


def test_a_restart_applies_new_flags():
    shell, pid = Shell(), main_pid()
    with ThreadPoolExecutor() as pool:
        status = pool.submit(shell.finish)  # a client answers pings during the grace period
        sh(RESTART)
    assert status.result() == "Failure"
    wait_for_restart(pid)
    assert "completed" in audited_outcomes()


def test_a_killed_main_process_is_restarted():
    shell, pid = start_sleep(), main_pid()
    assert "failed" not in audited_outcomes()
    os.kill(pid, signal.SIGKILL)
    assert shell.finish() == "Failure"
    wait_for_restart(pid)
    assert not is_running(shell.parent) and not is_running(shell.pid)
    assert "failed" in audited_outcomes()
    assert show("NRestarts") == "1"


def test_the_watchdog_ends_a_frozen_main_process():
    assert "Watchdog timeout" not in journal()
    # Or the kubelet would count this outage and the one before as one.
    wait_until(lambda: metric("streamsrv_cri_calls_total", '"Status"'))
    shell, pid = start_sleep(), main_pid()
    os.kill(pid, signal.SIGSTOP)
    assert shell.finish() != "Success"
    wait_for_restart(pid)
    wait_until(lambda: not is_running(shell.pid))
    assert "Watchdog timeout" in journal()
    assert show("NRestarts") == "2"
    assert "container runtime is down" not in journal("kubelet")  # its reason for NotReady


def test_a_shell_outlives_a_restart_of_containerd(no_service_restarts):
    shell = Shell()
    sh("systemctl restart containerd")
    assert shell.answers()
    shell.exit()
    kubelet.wait_for_exec()
    assert who_serves() == "streamsrv.service"
    create_and_delete_a_pod()


def test_removing():
    sh("systemctl stop streamsrv")  # the way back must work without it
    assert show("Result") == "success"
    sh(SWITCH_KUBELET)
    sh("systemctl start streamsrv")
    sh(REMOVE)
    kubelet.wait_for_exec()
    assert who_serves() == "containerd.service"
    create_and_delete_a_pod()
    assert show("LoadState") == "not-found"
    assert sh("pgrep --full '[/]opt/streamsrv' || true") == ""
    assert sh("find /etc /opt /run /var/lib /dev/shm -xdev -name '*streamsrv*'") == ""
