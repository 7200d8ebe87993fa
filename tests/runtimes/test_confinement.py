"""A direct exec is confined exactly as one that the kubelet starts."""

import os
import re
import resource
import signal
import tempfile
from pathlib import Path

import pytest

from tests.support.tools import RUNC_ROOT, RUNTIME
from tests.support.waiting import wait_until
from .bare import reconfigured

pytestmark = pytest.mark.lab

REPORT = """
id; pwd; umask; env | sort; ls /proc/self/fd
cat /proc/self/limits /proc/self/cgroup; echo oom=$(cat /proc/self/oom_score_adj)
grep -E '^(Uid|Gid|Groups|Cap|NoNewPrivs|Seccomp|SigIgn|SigBlk|Cpus_allowed)' /proc/self/status
for namespace in /proc/self/ns/*; do readlink $namespace; done
"""
RESTRICTED = {
    "workingDir": "/tmp",
    "env": [{"name": "GREETING", "value": "two words"}, {"name": "TERM", "value": "dumb"}],
    "resources": {"requests": {"memory": "64Mi"}, "limits": {"memory": "128Mi"}},
    "securityContext": {
        "runAsUser": 1234,
        "runAsGroup": 5678,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"], "add": ["NET_BIND_SERVICE"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    },
}


def unusual_circumstances():
    os.umask(0o077)
    Path("/proc/self/oom_score_adj").write_text("777")
    signal.signal(signal.SIGQUIT, signal.SIG_IGN)
    for limit, soft in (resource.RLIMIT_STACK, 4 << 20), (resource.RLIMIT_NOFILE, 777):
        resource.setrlimit(limit, (soft, resource.getrlimit(limit)[1]))


def report(kubectl, pod, tty):
    if not tty:
        return kubectl.sh(REPORT, pod)
    # The kubelet can lose the end of a terminal's output, so the command waits to be told to go.
    terminal = kubectl.on_terminal("exec", "-it", pod, "--", "sh", "-c", REPORT + "read _")
    terminal.expect(b"uts:[")
    terminal.expect(b"\n")
    terminal.type(b"\n")
    assert terminal.finish() == 0
    return terminal.screen.decode().strip()


@pytest.mark.parametrize(
    ("binary", "restricted"),
    [("runc", False), ("runc", True), ("crun", True)],
    ids=["plain", "restricted", "crun"],
)
def test_as_under_the_kubelet(serve, connect, admin, start_pod, binary, restricted):
    pod = "sleeper"
    if restricted:
        spec = {"runtimeClassName": "crun"} if binary == "crun" else {}
        pod = start_pod(RESTRICTED, securityContext={"supplementalGroups": [42]}, **spec)
    environment = os.environ | {"SERVER_SECRET": "hidden"}
    flags = ["--runtime=cri", "--exec-via=direct"]
    server = serve(*flags, env=environment, preexec_fn=unusual_circumstances)
    ours = connect(server)
    for tty in False, True:
        seen, expected = report(ours, pod, tty), report(admin, pod, tty)
        if binary == "crun":  # its exec passes on the shim's OOM score, and ours the container's
            score = admin.sh("cat /proc/1/oom_score_adj", pod).strip()
            expected = re.sub(r"oom=-?\d+", f"oom={score}", expected)
        assert seen.splitlines() == expected.splitlines()
        facts = ["uid=1234", ",5678", "NoNewPrivs:\t1", "Seccomp:\t2", "CapBnd:\t0000000000000400"]
        assert [fact in seen for fact in facts] == [restricted] * len(facts), seen
    server.wait_for_log(f"/{binary} --root ")


@pytest.mark.parametrize("spec", [{}, {"runtimeClassName": "crun"}], ids=["runc", "crun"])
@pytest.mark.sampled
def test_an_option_changes_only_what_it_names(serve, connect, admin, start_pod, spec):
    pod = start_pod(RESTRICTED, **spec)
    ours = connect(serve("--runtime=cri", "--allow-exec-as=non-root", "--toolbox=/bin/busybox"))
    script = REPORT.replace("echo oom=", "# ")  # which differs under crun, as above
    theirs = set(admin.sh(script, pod).splitlines())
    for flag, named in {
        "--workdir=/dev": "/dev|/tmp|PWD=.*",
        "--env=GREETING=other": "GREETING=.*",
        "--user=nobody": "(uid=|Uid:|Gid:|Groups:).*",
        "--timeout=1h": None,
        "--toolbox": r"PATH=.*|\d+",  # and its descriptors
    }.items():
        seen = ours.output("exec", pod, "--", "streamsrv:run", flag, "--", "sh", "-c", script)
        changed = theirs ^ set(seen.splitlines())
        assert bool(changed) == bool(named), flag
        assert [line for line in changed if not re.fullmatch(named, line)] == [], flag


def test_another_user_in_a_user_namespace(serve, connect, start_pod):
    pod, script = start_pod(hostUsers=False), "id -u > /dev/stdout"
    kubectl = connect(serve("--runtime=cri", "--allow-exec-as=non-root"))
    run = "exec", pod, "--", "streamsrv:run"
    assert kubectl.output(*run, "--user=77", "--", "sh", "-c", script) == "77\n"
    assert kubectl.run(*run, "--user=70000", "--", "true").returncode == 1  # it is not mapped


def test_a_folder_cannot_be_one_of_the_runtimes_descriptors(serve, connect):
    kubectl = connect(serve("--runtime=cri"))
    for folder in "/proc/self/fd/7", "/proc/1/cwd":
        done = kubectl.run("exec", "sleeper", "--", "streamsrv:run", f"--workdir={folder}", "pwd")
        assert (done.returncode, f"--workdir {folder}".encode() in done.stderr) == (1, True)


def test_the_server_stays_in_its_own_cgroups(serve, connect):
    server = serve("--runtime=cri", "--exec-via=direct")
    for _ in range(2):
        assert connect(server).sh("echo hi") == "hi\n"
    assert Path(f"/proc/{server.pid}/cgroup").read_text() == Path("/proc/self/cgroup").read_text()


def check_streams_can_be_reopened(connect, server, pod):
    script = "echo out > /dev/stdout; echo err > /dev/stderr; head -n1 /dev/stdin"
    for flavour in "websocket", "spdy":
        kubectl = connect(server, flavour)
        session = kubectl.start("exec", "-i", pod, "--", "sh", "-c", script)
        session.stdin.write(b"in\n")
        session.stdin.flush()
        assert (session.stdout.read(), session.stderr.read()) == (b"out\nin\n", b"err\n")
        with kubectl.on_terminal(
            "exec", "-it", pod, "--", "sh", "-c", "echo hi > /dev/stdout"
        ) as t:
            assert (t.finish(), t.screen.strip()) == (0, b"hi")


@pytest.mark.parametrize("user", [0, 1234])
def test_dev_stdout_in_a_pod_with_a_user_namespace(serve, connect, start_pod, user):
    pod = start_pod({"securityContext": {"runAsUser": user}}, hostUsers=False)
    check_streams_can_be_reopened(connect, serve("--runtime=cri", "--exec-via=direct"), pod)


@pytest.mark.parametrize("user", [0, 1234])
@pytest.mark.parametrize("binary", ["runc", "crun"])
@pytest.mark.full_size
def test_dev_stdout_in_a_bare_user_namespace(serve, connect, binary, user):
    def change(spec):
        ids = [{"containerID": 0, "hostID": 300_000, "size": 65_536}]
        spec["linux"] |= {"uidMappings": ids, "gidMappings": ids}
        spec["linux"]["namespaces"].append({"type": "user"})
        spec["process"]["user"] = {"uid": user, "gid": user}

    with tempfile.TemporaryDirectory() as folder:  # the container's root cannot enter `tmp_path`
        os.chmod(folder, 0o755)
        with reconfigured(binary, Path(folder), change):
            flags = ["--runtime=oci", f"--runtime-root={folder}/root", f"--oci-binary={binary}"]
            check_streams_can_be_reopened(connect, serve(*flags), "sleeper")


def test_a_descriptor_limit_that_the_container_set_for_itself(serve, connect, admin, start_pod):
    pod = start_pod({"command": ["sh", "-c", "ulimit -Sn 99; exec sleep inf"]})
    wait_until(lambda: " 99 " in admin.sh("grep files /proc/1/limits", pod))
    expected = admin.sh("ulimit -Sn", pod)
    assert expected != "99\n"
    # Under CRI-O, `--runtime oci` finds no sandbox's process to take the limit from.
    by_oci = [["--runtime=oci", f"--runtime-root={RUNC_ROOT}"]] * (RUNTIME == "containerd")
    for flags in ["--runtime=cri"], *by_oci:
        server = serve(*flags, preexec_fn=unusual_circumstances)
        assert connect(server).sh("ulimit -Sn", pod) == expected


@pytest.mark.parametrize("score", [None, 321])
@pytest.mark.parametrize("binary", ["runc", "crun"])
@pytest.mark.sampled
def test_a_bare_container_gives_its_oom_score(serve, connect, tmp_path, binary, score):
    def change(spec):
        spec["process"] |= {"oomScoreAdj": score} if score else {}

    with reconfigured(binary, tmp_path, change) as pid:
        flags = ["--runtime=oci", f"--runtime-root={tmp_path}/root", f"--oci-binary={binary}"]
        kubectl = connect(serve(*flags, preexec_fn=unusual_circumstances))
        seen = kubectl.sh("cat /proc/self/oom_score_adj; true")
        assert seen == Path(f"/proc/{pid}/oom_score_adj").read_text() != "777\n"
