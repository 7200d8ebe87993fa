"""A node with running pods gets streamsrv. The checks run in order, each on what the last left."""

from pathlib import Path

import pytest

from . import kubelet
from .node import STATE, containers, main_pid, sh, show, steps

PODS = "plain", "restricted", "privileged", "crun"
RESTRICTED = {
    "resources": {"requests": {"memory": "64Mi"}, "limits": {"memory": "128Mi"}},
    "securityContext": {
        "runAsUser": 1234,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    },
}
# One failure restarts the container, so the probe shows whether an outage of streamsrv can.
PROBE = {
    "exec": {"command": ["true"]},
    "failureThreshold": 1,
    "periodSeconds": 15,
    "timeoutSeconds": 120,
}
REPORT = """
echo apparmor=$(cat /proc/self/attr/current); echo cgroup=$(cat /proc/self/cgroup)
echo oom=$(cat /proc/self/oom_score_adj); echo nice=$(cut -d' ' -f19 /proc/self/stat)
id; umask; env | sort; ls /proc/self/fd; cat /proc/self/limits
grep -E '^(Uid|Gid|Groups|Cap|NoNewPrivs|Seccomp|SigIgn|SigBlk)' /proc/self/status
for namespace in /proc/self/ns/*; do readlink $namespace; done
"""
INSTALL, START, LIST_PODS, SWITCH_KUBELET = steps("Installing")


def confinement(pod):
    shell = kubelet.Shell(pod, tty=False)
    cgroup = Path(f"/proc/{shell.pid}/cgroup").read_text()  # as the node sees it
    shell.exit()
    return shell.served_by, [cgroup, *kubelet.run(pod, REPORT).splitlines()]


def make_default(runtime):
    """Choose the OCI runtime of new pods: without an API server, there is no RuntimeClass."""
    sh(f'sed -i \'/^default_runtime_name/ s/".*"/"{runtime}"/\' /etc/containerd/config.toml')
    sh("systemctl restart containerd")


@pytest.fixture(scope="module")
def pods():
    sh("ctr --namespace k8s.io images import /srv/busybox.tar")
    make_default("crun")
    kubelet.add_pod("crun")
    kubelet.wait_for_pods()
    make_default("runc")
    kubelet.add_pod("plain", livenessProbe=PROBE)
    kubelet.add_pod("restricted", **RESTRICTED)
    kubelet.add_pod("privileged", securityContext={"privileged": True})
    kubelet.wait_for_pods()
    return containers()


@pytest.fixture(scope="module")
def without_streamsrv(pods):
    return {pod: confinement(pod) for pod in PODS}


@pytest.fixture(autouse=True)
def no_pod_restarts(pods):
    yield
    assert containers() == pods


def test_the_node_confines_commands(without_streamsrv):
    assert sh("stat --file-system --format %T /sys/fs/cgroup") == "cgroup2fs"
    assert len(sh("crun --root /run/containerd/runc/k8s.io list --quiet").split()) >= 2
    for pod, (unit, facts) in without_streamsrv.items():
        profile = "unconfined" if pod == "privileged" else "cri-containerd.apparmor.d (enforce)"
        assert unit == "containerd.service"
        assert f"apparmor={profile}" in facts
        assert facts[0].startswith("0::/kubepods.slice/")


def test_installing_beside_the_kubelet():
    sh(INSTALL)
    sh(START)
    listed = sh(LIST_PODS)
    assert all(f" {pod}-vm " in listed for pod in PODS), listed
    assert sh(f"kubectl --kubeconfig {STATE}/kubeconfig exec plain-vm -- echo hi") == "hi"
    assert kubelet.who_serves() == "containerd.service"


def test_systemd_accepts_every_setting():
    assert sh("systemd-analyze verify streamsrv.service 2>&1") == ""
    assert show("NRestarts") == "0"


def test_installing_under_the_kubelet():
    sh(SWITCH_KUBELET)
    kubelet.wait_for_exec()
    assert kubelet.who_serves() == "streamsrv.service"


def test_the_kubelet_still_has_statistics():
    def measured():
        pods = kubelet.get("/stats/summary")["pods"]
        return [c["memory"]["workingSetBytes"] for pod in pods for c in pod["containers"] or []]

    kubelet.wait_until(lambda: len(measured()) == len(PODS))


@pytest.mark.parametrize("pod", PODS)
def test_commands_are_confined_as_without_streamsrv(without_streamsrv, pod):
    unit, facts = confinement(pod)
    _, expected = without_streamsrv[pod]
    assert unit == "streamsrv.service"
    assert "oom=-999" not in facts
    if pod == "crun":  # under containerd, its commands get the shim's score, not the container's
        own = kubelet.run(pod, "echo oom=$(cat /proc/1/oom_score_adj)").strip()
        expected = [own if fact.startswith("oom=") else fact for fact in expected]
    assert facts == expected


def test_the_server_keeps_its_protection_and_its_cgroup():
    shell = kubelet.Shell()
    for pid in main_pid(), shell.parent:
        assert sh(f"cat /proc/{pid}/oom_score_adj") == "-999"
        assert sh(f"cat /proc/{pid}/cgroup") == "0::/system.slice/streamsrv.service"
        assert sh(f"prlimit --pid {pid} --nofile --noheadings --output SOFT") == "1048576"
    shell.exit()
