"""Containers under a bare runc, crun or runsc, made from the lab's busybox."""

import json
import subprocess
import uuid
from contextlib import contextmanager

from .tools import LAB

SLEEPER = {
    "io.kubernetes.cri.container-name": "main",
    "io.kubernetes.cri.sandbox-name": "sleeper",
    "io.kubernetes.cri.sandbox-namespace": "default",
}


def make_bundle(folder, annotations, command=("sleep", "inf")):
    """The bundle's name is the id for its container."""
    bundle = folder / f"bare-{uuid.uuid4().hex[:8]}"
    bundle.mkdir(parents=True)
    subprocess.run(["cp", "-a", LAB / "busybox", bundle / "rootfs"], check=True)
    subprocess.run(["runc", "spec"], cwd=bundle, check=True)
    spec = json.loads((bundle / "config.json").read_text())
    spec["process"] |= {"terminal": False, "args": list(command), "env": ["PATH=/bin"]}
    spec["root"]["readonly"] = False
    spec["annotations"] = annotations
    spec["mounts"] = [mount for mount in spec["mounts"] if mount["type"] != "cgroup"]
    (bundle / "config.json").write_text(json.dumps(spec))
    return bundle


@contextmanager
def bare_container(binary, folder, annotations, command=("sleep", "inf")):
    """Yield the id of a running container. The runtime's state folder is `folder / "root"`."""
    name = (bundle := make_bundle(folder, annotations, command)).name
    runtime = [binary, f"--root={folder / 'root'}"]
    flags = ["--network=none"] * (binary == "runsc")
    with (bundle / "log").open("w+") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        started = subprocess.run([*runtime, *flags, "run", "--detach", name], cwd=bundle, **streams)
    try:
        assert started.returncode == 0, (bundle / "log").read_text()
        yield name
    finally:
        subprocess.run([*runtime, "delete", "--force", name])


@contextmanager
def bare_containers(binary, folder):
    """Yield a state folder that holds the pod `sleeper`."""
    with bare_container(binary, folder, SLEEPER):
        yield folder / "root"
