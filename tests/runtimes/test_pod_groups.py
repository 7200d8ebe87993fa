"""`--user` keeps the groups that the pod gives to all its processes, and none of the image's."""

import json

import pytest

from tests.streams.targets import manifest
from .bare import reconfigured

pytestmark = pytest.mark.lab

CONTEXT = {"runAsUser": 7, "runAsGroup": 8, "fsGroup": 2000, "supplementalGroups": [3000, 0]}


def groups(kubectl, pod, user):
    shown = kubectl.output("exec", pod, "--", "streamsrv:run", "--user", user, "--", "id", "-G")
    return sorted(map(int, shown.split()))


def check_groups(serve, connect, pod, *flags):
    kubectl = connect(serve(*flags, "--allow-exec-as=non-root"))
    assert groups(kubectl, pod, "nobody") == [2000, 3000, 65534]
    assert groups(kubectl, pod, "nobody:5") == [5, 2000, 3000]
    kubectl = connect(serve(*flags, "--allow-exec-as=any"))
    assert groups(kubectl, pod, "nobody") == [0, 2000, 3000, 65534]


@pytest.mark.containerd
def test_under_containerd(serve, connect, start_pod):
    check_groups(serve, connect, start_pod(securityContext=CONTEXT), "--runtime=cri")


def test_in_a_local_pod(serve, connect, tmp_path):
    pod = manifest("local", "sleep inf", workingDir="/")
    pod["spec"]["securityContext"] = CONTEXT
    (path := tmp_path / "pods.json").write_text(json.dumps(pod))
    check_groups(serve, connect, "local", f"--pods={path}")


def test_in_a_bare_container(serve, connect, tmp_path):
    def change(spec):
        spec["process"]["user"] = {"uid": 7, "gid": 8, "additionalGids": [8, 10, 2000, 3000, 0]}
        (etc,) = tmp_path.glob("*/rootfs/etc")
        (etc / "passwd").write_text("app:x:7:8::/:\nnobody:x:65534:65534::/:\n")
        (etc / "group").write_text("wheel:x:10:app\n")

    with reconfigured("runc", tmp_path, change):
        check_groups(serve, connect, "sleeper", "--runtime=oci", f"--runtime-root={tmp_path}/root")
