"""A node with running pods gets streamsrv, in every way. Each check builds on the one before."""

import json
import os
import signal
import socket
import subprocess
from glob import glob
from itertools import count
from pathlib import Path

import pytest

from . import kubelet
from .kubelet import Shell, who_serves
from .node import (
    IS_VM,
    STATE,
    containers,
    fails,
    files,
    is_running,
    journal,
    main_pid,
    sh,
    show,
    steps,
    wait_until,
)
from .operating import (  # noqa: F401
    AUDIT_LOG,
    BUNDLE,
    HELM,
    PROOF_TIMEOUT,
    alarms,
    create_and_delete_a_pod,
    events,
    in_namespaces,
    labels,
    no_service_restarts,
    unharmed,
    wait_for_node,
    wait_for_streamsrv,
    wait_until_served_by,
)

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
WEB_SERVER = ["sh", "-c", "echo hello > /tmp/index.html; exec httpd -f -p 8080 -h /tmp"]
BY_HAND = steps("By hand")
WAIT = "--wait --timeout 15m"
FLAGS_FILE = Path("/var/lib/kubelet/kubeadm-flags.env")
# Runs `streamsrv install`, which is killed just before its Nth change to a file or a unit.
KILLED_INSTALL = """
import itertools, os, sys
from streamsrv.cli import main
changes, last = itertools.count(), int(sys.argv.pop())
def audit(event, details):
    acts = event == "subprocess.Popen" and {"start", "restart", "daemon-reload"} & {*details[1]}
    if acts or event == "os.rename":
        if next(changes) == last:
            os.kill(os.getpid(), 9)
sys.addaudithook(audit)
main(["install"])
"""


def confinement(pod):
    shell = kubelet.Shell(pod, tty=False)
    cgroup = Path(f"/proc/{shell.pid}/cgroup").read_text()  # as the node sees it
    shell.exit()
    facts = [cgroup, *kubelet.run(pod, REPORT).splitlines()]
    # On cgroup v1, crun leaves a command in its starter's cgroup of systemd's own hierarchy.
    return shell.served_by, [fact.replace(shell.served_by, "") for fact in facts]


def make_default(runtime):
    """Choose the OCI runtime of new pods: without an API server, there is no RuntimeClass."""
    sh(f'sed -i \'/^default_runtime_name/ s/".*"/"{runtime}"/\' /etc/containerd/config.toml')
    sh("systemctl restart containerd")


@pytest.fixture(scope="module")
def pods():
    wait_for_node()
    sh("for file in /srv/*.tar; do ctr --namespace k8s.io images import $file; done")
    sh("tar -C /root -xf /srv/streamsrv-*.tar.gz")
    for runtime, container in ("crun", {}), ("gvisor", {"command": WEB_SERVER}):
        make_default(runtime)
        kubelet.add_pod(runtime, **container)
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


@pytest.fixture(scope="module")
def stock_files(pods):
    return files()


def test_the_node_confines_commands(without_streamsrv, stock_files):
    assert len(sh("crun --root /run/containerd/runc/k8s.io list --quiet").split()) >= 2
    assert {unit for unit, _ in without_streamsrv.values()} == {"containerd.service"}
    if IS_VM:
        assert sh("stat --file-system --format %T /sys/fs/cgroup") == "cgroup2fs"
        for pod, (_, facts) in without_streamsrv.items():
            profile = "unconfined" if pod == "privileged" else "cri-containerd.apparmor.d (enforce)"
            assert f"apparmor={profile}" in facts
            assert facts[0].startswith("0::/kubepods.slice/")


def test_a_dry_run_and_a_refusal_change_nothing(stock_files):
    assert "restart kubelet.service" in sh(f"{BUNDLE} install --dry-run")
    assert "--bogus" in fails(f"{BUNDLE} install -- --bogus")
    sh("mount --bind -o ro /opt /opt")
    refusal = fails(f"{BUNDLE} install")
    sh("umount /opt")
    assert "/opt is read-only; an immutable host is not supported. Nothing has been" in refusal
    assert "NOT under streamsrv" in fails(f"{BUNDLE} status")
    assert not files() ^ stock_files


@pytest.mark.parametrize("step", ["Copying", "Starting", "Restarting kubelet", "Proving"])
def test_the_hosts_timer_undoes_an_installer_that_is_killed(stock_files, step):
    argv = [*glob(BUNDLE), "install", f"--timeout={PROOF_TIMEOUT}s"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as installer:
        assert any(line.startswith(step) for line in installer.stdout)
        installer.kill()
    assert show("ActiveState", "streamsrv-undo.timer") == "active"
    wait_until(lambda: not os.path.exists("/etc/streamsrv"))
    wait_until_served_by("containerd.service")
    assert not files() ^ stock_files
    assert (show("ActiveState"), labels()) == ("inactive", {})


@in_namespaces
def test_it_may_be_killed_between_any_two_changes(stock_files):
    [python] = glob("/root/streamsrv-*/python/bin/python3")
    for number in count():
        argv = [python, "-c", KILLED_INSTALL, str(number)]
        if not subprocess.run(argv, stdout=subprocess.DEVNULL).returncode:
            break
        if os.path.exists("/etc/streamsrv/undo/committed"):
            sh("streamsrv uninstall")
        elif show("ActiveState", "streamsrv-undo.timer") == "active":
            sh("systemctl start streamsrv-undo.service")  # as the timer would
        else:  # it was not yet armed, so only its own files are there
            assert not os.path.exists("/opt/streamsrv")
            sh(f"{BUNDLE} uninstall")
        wait_until_served_by("containerd.service")
        assert not files() ^ stock_files, number
    assert number > 30
    sh("streamsrv uninstall")


@in_namespaces
def test_an_install_that_cannot_be_proved_says_why_and_is_undone(stock_files):
    flags = "--audit-log /missing/audit"
    failure = fails(f"{BUNDLE} install --timeout {PROOF_TIMEOUT // 2}s -- {flags}")
    assert "/missing/audit: No such file or directory. All changes have been undone" in failure
    assert not files() ^ stock_files


@in_namespaces
def test_a_node_that_was_installed_by_hand_is_taken_over(stock_files):
    flag = FLAGS_FILE.read_bytes()
    FLAGS_FILE.write_text("")  # as the manual says; so this also tries a kubelet's --config-dir
    for script in BY_HAND:
        sh(script)
    wait_until_served_by("streamsrv.service")
    sh("systemctl reload streamsrv; /opt/streamsrv/bin/streamsrv status")
    Path("/etc/systemd/system/streamsrv.service.d").mkdir()
    Path("/etc/systemd/system/streamsrv.service.d/flags.conf").write_text(
        "[Service]\nExecStart=\nExecStart=/opt/streamsrv/bin/streamsrv serve --runtime=cri \\\n"
        f"  --cri-listen=unix:///run/streamsrv.sock --state-dir={STATE} --audit-log={AUDIT_LOG}\n"
    )
    sh("systemctl daemon-reload; systemctl restart streamsrv")
    authority = (STATE / "ca.crt").read_bytes()

    assert "is taken over" in sh(f"{BUNDLE} install")
    assert os.listdir("/etc/kubernetes/kubelet.conf.d") == ["zz-streamsrv.conf"]
    assert sorted(os.listdir("/opt/streamsrv")) == ["bin", "current", "versions"]
    assert kubelet.run("plain", "echo taken over") and "taken over" in AUDIT_LOG.read_text()
    assert (STATE / "ca.crt").read_bytes() == authority
    sh("streamsrv uninstall --delete-state")
    FLAGS_FILE.write_bytes(flag)
    sh("systemctl restart kubelet")
    wait_until_served_by("containerd.service")
    assert (files() ^ stock_files, STATE.exists()) == (set(), False)


def test_installing_beside_a_pod_that_has_taken_the_port(stock_files):
    with socket.create_server(("127.0.0.1", 10350)):
        assert "no client can connect directly" in sh(f"{BUNDLE} install -- --builtins")
        assert who_serves() == "streamsrv.service"
        assert "the part 'port' is down" in fails("streamsrv status")
    wait_for_streamsrv()
    assert sh(f"kubectl --kubeconfig {STATE}/kubeconfig exec plain-vm -- echo hi") == "hi"
    assert not stock_files - files()
    assert "Nothing needs to change" in sh("streamsrv install")
    assert sh("cd /etc/systemd/system; systemd-analyze verify streamsrv*.* 2>&1") == ""
    assert (show("NRestarts"), alarms(), list(labels())) == ("0", 0, ["version"])


def test_the_kubelet_still_has_statistics():
    def measured():
        pods = kubelet.get("/stats/summary")["pods"]
        return [c["memory"]["workingSetBytes"] for pod in pods for c in pod["containers"] or []]

    kubelet.wait_until(lambda: len(measured()) >= len(PODS))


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


def test_gvisor_is_entered_directly_and_has_signals_and_port_forward():
    run = "kubectl exec gvisor-vm -- streamsrv:run"
    assert "Starting gVisor" in sh(f"{run} -- dmesg")
    assert "exit code 124" in fails(f"{run} --timeout 5s -- sh -c 'sleep 9999; true'")
    assert "sleep 9999" not in kubelet.run("gvisor", "ps")
    assert "default/gvisor-vm/main goes direct: /usr/local/bin/runsc" in journal()
    argv = ["kubectl", "port-forward", "gvisor-vm", "18080:8080"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as forward:
        try:
            forward.stdout.readline()
            assert sh("busybox wget -q -O - http://127.0.0.1:18080/") == "hello"
        finally:
            forward.kill()


@pytest.mark.skipif(not IS_VM, reason="it needs cgroup v2, and the right to lower an OOM score")
def test_the_server_keeps_its_protection_and_its_cgroup():
    shell = kubelet.Shell()
    for pid in main_pid(), shell.parent:
        assert sh(f"cat /proc/{pid}/oom_score_adj") == "-999"
        assert sh(f"cat /proc/{pid}/cgroup") == "0::/system.slice/streamsrv.service"
        assert sh(f"prlimit --pid {pid} --nofile --noheadings --output SOFT") == "1048576"
    shell.exit()


def start_job(name):
    """Start a job that runs until `end_job`."""
    script = "until rm /tmp/end; do sleep 1; done; echo kept"
    sh(f"kubectl exec plain-vm -- streamsrv:run --job {name} --detach -- sh -c '{script}'")


def waits_for_job(name, *words):
    start_job(name)
    pid = main_pid()
    with subprocess.Popen(["streamsrv", *words], stdout=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("Waiting") and name in line for line in process.stdout)
        assert (main_pid(), process.poll()) == (pid, None)
        kubelet.run("plain", "touch /tmp/end")
        process.stdout.read()
    assert process.returncode == 0


@in_namespaces
def test_new_flags_wait_for_jobs_unless_forced_and_nothing_is_bypassed():
    before = main_pid("kubelet")
    waits_for_job("first", "install", "--", "--builtins", "--max-jobs=50")
    assert sh("kubectl exec plain-vm -- streamsrv:attach first 2> /dev/null") == "kept"
    start_job("second")
    said = sh("streamsrv install --force -- --builtins --shutdown-grace=1s")
    assert "Ending these jobs: second in default/plain-vm" in said
    assert (main_pid("kubelet"), alarms()) == (before, 0)


@in_namespaces
def test_an_operator_may_choose_to_have_no_bypass():
    sh("streamsrv install --no-bypass")
    assert glob("/etc/systemd/system/**/*bypass*", recursive=True) == []
    os.kill(pid := main_pid(), signal.SIGKILL)
    wait_for_streamsrv(pid)
    assert alarms() == 0


def test_uninstalling_waits_for_jobs_and_leaves_every_file_as_it_was(stock_files):
    waits_for_job("last", "uninstall")
    assert (who_serves(), labels(), files() ^ stock_files) == ("containerd.service", {}, set())
    assert any(b"kept" in file.read_bytes() for file in STATE.glob("jobs/*/stdout*"))
    create_and_delete_a_pod()


def test_helm_install():
    values = f"image=localhost/streamsrv:lab,auditLog={AUDIT_LOG},toolbox=true"
    sh(f"{HELM} install streamsrv deploy/chart --create-namespace --set {values} {WAIT}")
    assert (who_serves(), labels()["release"]) == ("streamsrv.service", "streamsrv")
    assert "streamsrv:run" in sh("kubectl exec plain-vm -- streamsrv:help")


def lead_service_to_its_pod(name):
    """The node has no kube-proxy."""
    get = f"kubectl --namespace streamsrv get {{}}/{name} --output jsonpath={{}}"
    service, pod = (
        sh(get.format("service", "{.spec.clusterIP}")),
        sh(get.format("pod", "{.status.podIP}")),
    )
    sh(f"ip address add {service}/32 dev lo")
    listening = f"--socket-property ListenStream={service}:10351"
    sh(f"systemd-run --unit {name} {listening} /lib/systemd/systemd-socket-proxyd {pod}:10351")


def test_sessions_have_names_with_either_replica_and_an_operator_ends_them():
    def last_identity():
        sh("kubectl exec plain-vm -- true")
        return json.loads(AUDIT_LOG.read_text().splitlines()[-1])["identity"]

    for number in 0, 1:
        lead_service_to_its_pod(f"streamsrv-webhook-{number}")
    wait_until(lambda: last_identity() == "admission")
    sh("systemctl stop streamsrv-webhook-0.socket streamsrv-webhook-0.service")
    wait_until(lambda: last_identity() == "admission")

    script = "while sleep 1; do echo tick; done"
    argv = ["kubectl", "exec", "plain-vm", "--", "sh", "-c", script]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as client:
        client.stdout.readline()
        [session] = json.loads(sh("streamsrv sessions list --json"))
        assert (session["user"], session["node"]) == ("kubernetes-super-admin", "vm")
        assert sh(f"streamsrv sessions watch {session['id']} | head -n 1 || true") == "tick"
        sh(f"streamsrv sessions kill {session['id']}")
        assert b"an operator has killed it" in client.communicate()[1]
    assert session["id"] in sh(
        "streamsrv sessions search --user kubernetes-super-admin --text tick"
    )
    [kill] = [line for line in AUDIT_LOG.read_text().splitlines() if '"kill-session"' in line]
    assert json.loads(kill)["user"] == "kubernetes-super-admin"
    sh("systemctl stop streamsrv-webhook-1.socket streamsrv-webhook-1.service")


def test_deleting_the_agent_changes_nothing(no_service_restarts):  # noqa: F811
    before = files()
    sh("kubectl --namespace streamsrv delete pods --all")
    sh("kubectl --namespace streamsrv rollout status daemonset/streamsrv-agent --timeout 10m")
    assert not files() ^ before


def upgrade(tag):
    image = f"localhost/streamsrv:{tag}"
    return f"{HELM} upgrade streamsrv deploy/chart --reuse-values --set image={image}"


def runs_from(pid):
    return os.readlink(f"/proc/{pid}/exe").split("/")[4]


def test_helm_upgrade_keeps_a_shell_open(no_service_restarts):  # noqa: F811
    old = Shell()
    with old.answering_pings():
        sh(f"{upgrade('later')} {WAIT}")
    new = Shell()
    assert (labels()["version"], runs_from(new.parent)) == ("99", "99-later")
    assert "The relay stays at" in sh("streamsrv status")
    assert old.answers()
    old.exit()
    wait_until(lambda: not is_running(old.parent))
    new.exit()


def test_a_broken_upgrade_changes_nothing(no_service_restarts):  # noqa: F811
    before, old = files(), Shell()
    with old.answering_pings():
        sh(upgrade("broken"))
        [message] = wait_until(lambda: events("StreamsrvFailed"))
    assert "broken on purpose. All changes have been undone" in message
    assert (labels()["version"], files() ^ before) == ("99", set())
    assert old.answers()
    old.exit()
    assert "broken on purpose" in sh("kubectl logs --namespace streamsrv -l app.kubernetes.io/name")


def test_helm_rollback(no_service_restarts):  # noqa: F811
    sh(f"{HELM} rollback streamsrv 1 {WAIT}")
    shell = Shell()
    assert "99" not in (labels()["version"], runs_from(shell.parent)[:2])
    shell.exit()
    assert alarms() == 0


def test_the_folder_is_deleted_before_a_reboot():
    sh("rm -r /opt/streamsrv; sync")
    assert who_serves() == "streamsrv.service"
