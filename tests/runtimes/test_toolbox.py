"""`serve --toolbox`: a shell and `kubectl cp` for an image with one program."""

import os
import shutil
from pathlib import Path

import pytest

from tests.server.observing import json_lines
from tests.support.server import PODS
from tests.support.waiting import wait_until
from .test_confinement import RESTRICTED

pytestmark = pytest.mark.lab

BUSYBOX = "/bin/busybox"
BARE = {"image": "localhost/bare:lab", "command": ["/app/sleep", "inf"]}
CONFINEMENT = """
cat /proc/$0/cgroup; wc -l < /proc/$0/mountinfo
grep -E '^(Uid|Gid|Groups|Cap|NoNewPrivs|Seccomp)' /proc/$0/status
for namespace in cgroup ipc mnt net pid user uts; do readlink /proc/$0/ns/$namespace; done
"""


@pytest.fixture
def server(serve, tmp_path):
    return serve("--runtime=cri", f"--toolbox={BUSYBOX}", f"--audit-log={tmp_path}/audit")


def mounts_held_by(server):
    links = (link for pid in server.pids for link in Path(f"/proc/{pid}/fd").iterdir())
    return sum(os.path.exists(link / "busybox") for link in links)


@pytest.mark.parametrize(
    "spec",
    [{}, {"runtimeClassName": "crun"}, {"hostUsers": False}],
    ids=["runc", "crun", "user namespace"],
)
@pytest.mark.sampled
def test_a_shell_and_cp_in_a_locked_down_image(server, connect, admin, start_pod, tmp_path, spec):
    rights = RESTRICTED["securityContext"] | {"readOnlyRootFilesystem": True}
    rights["capabilities"] = {"drop": ["ALL"]}
    data = {"volumeMounts": [{"name": "data", "mountPath": "/data"}]}
    volumes = [{"name": "data", "emptyDir": {"medium": "Memory"}}]
    pod = start_pod(BARE | data | {"securityContext": rights}, volumes=volumes, **spec)
    assert b"not found" in admin.run("exec", pod, "--", "sh", "-c", "true").stderr
    for flavour, shell in ("websocket", "sh"), ("spdy", "/bin/sh"):
        kubectl = connect(server, flavour)
        terminal = kubectl.on_terminal("exec", "-it", pod, "--", shell)
        terminal.type(b'exec 3>&1; "${PATH##*:}/id" -u | tr 1 x; exit 3\r')
        terminal.expect(b"x234")
        assert terminal.finish() == 3
        (tmp_path / "up").write_bytes(content := os.urandom(100_000))
        kubectl.output("cp", tmp_path / "up", f"{pod}:/data")
        kubectl.output("cp", f"{pod}:/data/up", tmp_path / flavour)
        assert (tmp_path / flavour).read_bytes() == content

    ours, main = (
        kubectl.output("exec", pod, "--", "sh", "-c", CONFINEMENT, p) for p in ("self", "1")
    )
    assert ours == main and "Seccomp:\t2" in ours
    assert (
        kubectl.sh("find / -xdev -name busybox; grep -c mode=555 /proc/1/mounts; true", pod)
        == "0\n"
    )
    script = (
        "for fd in /proc/$$/fd/*; do [ -d $fd ] && ls $fd/../.. | grep -c '^busybox$'; done; true"
    )
    assert (
        kubectl.sh(script, pod).split() == ["1"] * 7
    )  # each folder is the toolbox, and has no parent
    ends = [line for line in json_lines(tmp_path / "audit") if line["outcome"] != "started"]
    assert {line["toolbox"] for line in ends} == {True}

    assert mounts_held_by(server) == 1
    admin.output("delete", "pod", pod, "--wait=false")
    wait_until(lambda: mounts_held_by(server) == 0, 60)


def test_the_images_own_programs_win(server, connect, tmp_path):
    kubectl, script = connect(server), "readlink /proc/$$/exe; echo $PATH"
    own, path = kubectl.sh(script).split()
    asked = kubectl.output(
        "exec", "sleeper", "--", "streamsrv:run", "--toolbox", "sh", "-c", script
    )
    assert (own, asked.split()) == ("/bin/busybox", [own, f"{path}:/proc/self/fd/9"])
    ends = [line for line in json_lines(tmp_path / "audit") if line["outcome"] != "started"]
    assert [line.get("toolbox") for line in ends] == [None, True]


@pytest.mark.containerd  # CRI-O gives it every capability, which a lab may not have
def test_a_privileged_container_can_spoil_only_its_own(serve, connect, start_pod, tmp_path):
    original = Path(shutil.copy(BUSYBOX, tmp_path))
    kubectl = connect(serve("--runtime=cri", f"--toolbox={original}"))
    other, privileged = start_pod(BARE), start_pod({"securityContext": {"privileged": True}})
    assert kubectl.sh("echo before", other) == "before\n"
    run = "exec", privileged, "--", "streamsrv:run", "--toolbox", "--", "sh", "-c"
    assert b"Read-only" in kubectl.run(*run, "echo > /proc/self/fd/9/busybox").stderr
    device = "stat -L -c %d /proc/self/fd/9"
    assert kubectl.output(*run, device) != kubectl.sh(device, other)
    assert int(kubectl.output(*run, device)) != original.stat().st_dev


def test_a_pod_can_opt_out(server, connect, start_pod):
    pod, kubectl = start_pod(BARE, annotations={"streamsrv/toolbox": "false"}), connect(server)
    assert b"not found" in kubectl.run("exec", pod, "--", "sh").stderr
    asked = kubectl.run("exec", pod, "--", "streamsrv:run", "--toolbox", "--", "/app/sleep", "0")
    assert b'streamsrv/toolbox: "false"' in asked.stderr


def test_a_job_uses_it_too(server, connect, start_pod, tmp_path):
    run = "streamsrv:run", "--job=a", "--", "sh", "-c", "echo hi"
    assert connect(server).output("exec", start_pod(BARE), "--", *run) == "hi\n"

    def ending():
        lines = json_lines(tmp_path / "audit")
        return [line for line in lines if (line["verb"], line["outcome"]) == ("job", "completed")]

    assert wait_until(ending)[0]["toolbox"]


def test_local_pods(serve, connect):
    run = "exec", "sleeper", "--", "streamsrv:run", "--env=PATH=/nowhere", "--", "echo", "hi"
    assert connect(serve(f"--pods={PODS}", f"--toolbox={BUSYBOX}")).output(*run) == "hi\n"
    without = connect(serve(f"--pods={PODS}"))
    assert b"not found" in without.run(*run).stderr
    assert b"serve --toolbox" in without.run(*run[:4], "--toolbox", "true").stderr


@pytest.mark.parametrize(
    ("path", "why"),
    [
        ("/bin/true", "not a static executable"),
        (__file__, "not a static executable"),
        ("/dev/zero", "not a file"),
        ("/no/such", "not a file"),
    ],
    ids=["dynamic", "text", "device", "missing"],
)
def test_what_is_no_static_busybox_stops_the_server(serve, path, why):
    server = serve(f"--toolbox={path}", wait=False)
    assert server.process.wait(60) == 1
    assert server.log.startswith(f"Error: --toolbox {path}: it is {why}")
