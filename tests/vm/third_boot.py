"""A node boots with an install that never finished, and is then uninstalled by Helm."""

import os

import pytest

from . import kubelet
from .node import containers, main_pid, sh, show, wait_until
from .operating import (  # noqa: F401
    HELM,
    alarms,
    create_and_delete_a_pod,
    labels,
    unharmed,
    wait_for_node,
    wait_for_streamsrv,
)


@pytest.fixture(scope="module")
def pods():
    wait_for_node()
    kubelet.wait_for_pods()
    kubelet.wait_for_exec()
    return containers()


def test_the_timer_acts_after_a_reboot_and_nothing_was_bypassed():
    wait_until(lambda: not os.path.exists("/etc/streamsrv/undo"))
    wait_for_streamsrv()
    command = sh(f"ps -ww -o args= {main_pid()}")
    assert "--audit-log" in command and "--max-jobs=77" not in command
    assert (show("NRestarts", "kubelet"), show("NRestarts"), alarms()) == ("0", "0", 0)


def test_helm_uninstall():
    sh(f"{HELM} uninstall streamsrv --wait --timeout 15m")
    assert (kubelet.who_serves(), labels()) == ("containerd.service", {})
    create_and_delete_a_pod()
    assert show("LoadState") == "not-found"
    wait_until(lambda: sh("pgrep --full '[/]opt/streamsrv' || true") == "")
    left = sh("find /etc /opt /run /usr/local /dev/shm -xdev -name '*streamsrv*'").split()
    assert left == ["/run/streamsrv-install.lock"]
