"""Fixtures: a folder in a pod with GNU's tools, or with busybox and a user that is not root."""

import os

import pytest

from tests.streams.targets import LAB_PODS, manifest
from tests.support.node import api, condition, unique
from tests.support.server import ServerProcess
from tests.support.tools import LAB, STREAMSRV
from tests.support.waiting import wait_until
from .support import PODS, Cli

# Root, but bound by the modes of files as others are
NO_OVERRIDE = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
VOLUME_GROUP = 2000


class Remote:
    """A new folder in a pod, and the CLI that reaches it."""

    def __init__(self, cli, pod, parent):
        self.cli, self._pod = cli, pod
        self.folder = parent
        self.folder = self.sh('mktemp -d "$PWD/XXXXXX"').strip()

    def __truediv__(self, name):
        return f"{self._pod}:{os.path.join(self.folder, name)}"

    def argv(self, script):
        return "exec", self._pod, "--", "sh", "-c", f'cd "$0" && {script}', self.folder

    def sh(self, script):
        return self.cli.output(*self.argv(script))


@pytest.fixture(scope="package")
def local_pod(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    with ServerProcess(folder, "--pods", PODS, program=[*NO_OVERRIDE, *STREAMSRV]) as server:
        yield server.kubeconfig, "sleeper", folder


@pytest.fixture(scope="package")
def lab_pod():
    mounts = [{"name": "data", "mountPath": "/data"}]
    pod = manifest(name := unique("copy"), "sleep inf", volumeMounts=mounts)
    rights = {"runAsUser": 1000, "runAsGroup": 1000, "fsGroup": VOLUME_GROUP}
    pod["spec"] |= {"securityContext": rights, "volumes": [{"name": "data", "emptyDir": {}}]}
    api("POST", LAB_PODS, pod | {"spec": pod["spec"] | {"nodeName": "real"}})
    wait_until(lambda: condition(api("GET", f"{LAB_PODS}/{name}"), "Ready") == "True", 90)
    yield LAB / "admin.kubeconfig", name, "/data"
    api("DELETE", f"{LAB_PODS}/{name}")


BUSYBOX = pytest.param(("lab_pod", "spdy"), marks=pytest.mark.lab, id="busybox")


@pytest.fixture(params=[pytest.param(("local_pod", "websocket"), id="gnu"), BUSYBOX])
def remote(request):
    fixture, transport = request.param
    kubeconfig, pod, parent = request.getfixturevalue(fixture)
    with Cli(kubeconfig, f"--transport={transport}") as cli:
        cli.argv[:0] = NO_OVERRIDE
        yield Remote(cli, pod, parent)
