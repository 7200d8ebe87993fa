"""Containers under a bare runc or crun, made from the lab's busybox."""

import json
import subprocess
import uuid
from contextlib import contextmanager

from .tools import LAB

SLEEPER = {
    "io.kubernetes.cri.container-type": "container",
    "io.kubernetes.cri.container-name": "main",
    "io.kubernetes.cri.sandbox-name": "sleeper",
    "io.kubernetes.cri.sandbox-namespace": "default",
}


@contextmanager
def bare_container(binary, folder, annotations, command=("sleep", "inf")):
    """Yield the id of a running container. The runtime's state folder is `folder / "root"`."""
    name = f"bare-{uuid.uuid4().hex[:8]}"
    bundle = folder / name
    bundle.mkdir(parents=True)
    subprocess.run(["cp", "-a", LAB / "busybox", bundle / "rootfs"], check=True)
    subprocess.run(["runc", "spec"], cwd=bundle, check=True)
    spec = json.loads((bundle / "config.json").read_text())
    spec["process"] |= {"terminal": False, "args": list(command), "env": ["PATH=/bin"]}
    spec["root"]["readonly"] = False
    spec["annotations"] = annotations
    spec["mounts"] = [mount for mount in spec["mounts"] if mount["type"] != "cgroup"]
    (bundle / "config.json").write_text(json.dumps(spec))
    runtime = [binary, f"--root={folder / 'root'}"]
    with (bundle / "log").open("w+") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        started = subprocess.run([*runtime, "run", "-d", name], cwd=bundle, **streams)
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
