"""Running many programs on the lab's node: as it comes, and with streamsrv under its kubelet."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.streams import host
from tests.streams.targets import LAB_PODS, manifest
from tests.support.kubectl import Kubectl
from tests.support.lab import lab
from tests.support.node import api, unique
from tests.support.server import ServerProcess
from tests.support.tools import LAB, RUNTIME_ENDPOINT, STREAMSRV
from tests.support.waiting import wait_until
from .comparing import UNINTENDED, describe, judge
from .running import run

SOCKET = "unix:///run/streamsrv-differential.sock"
NOHUP = '#!/bin/sh\ntrap "" HUP; exec "$@"\n'  # the lab's busybox has none
AT_ONCE = 24  # they mostly wait
STOCK_PATIENCE = 3  # seconds. If it is too short, a program that was the same counts as intended


def _kubectl(transport):
    kubectl = Kubectl(LAB / "admin.kubeconfig", transport)
    kubectl.env["GOGC"] = "off"  # which saves a fifth of the processor time of a short run
    return kubectl


@contextmanager
def new_pod():
    """A pod's name, and the host's path to its root folder. Its first process reaps orphans."""
    name = unique("differential")
    pod = manifest(name, "sleep inf & wait")
    pod["spec"]["nodeName"] = "real"
    api("POST", LAB_PODS, pod)
    try:
        wait_until(lambda: api("GET", f"{LAB_PODS}/{name}")["status"]["phase"] == "Running", 90)
        namespace = _kubectl("spdy").sh("readlink /proc/self/ns/pid", name).strip()
        root = Path(f"/proc/{host.init_of(namespace)}/root")
        (root / "bin/nohup").write_text(NOHUP)
        (root / "bin/nohup").chmod(0o755)
        yield name, root
    finally:
        api("DELETE", f"{LAB_PODS}/{name}", {"gracePeriodSeconds": 1})


def _run_all(programs, patience):
    with new_pod() as (pod, root), ThreadPoolExecutor(AT_ONCE) as threads:
        return list(
            threads.map(lambda p: run(p, _kubectl(p.transport), pod, root, patience), programs)
        )


def on_stock(programs):
    """A program that goes wrong here is printed and run once more; under streamsrv, never.

    Now and then containerd loses the EOF of an empty stdin, or the end of the output.
    """
    outcomes = dict(zip(programs, _run_all(programs, STOCK_PATIENCE), strict=True))
    wrong = [p for p in programs if UNINTENDED in judge(p, outcomes[p], p.truth)]
    for p in wrong:
        print(f"Wrong on the stock node, so run again: {describe(p, stock=outcomes[p])}\n")
    if wrong:
        outcomes.update(zip(wrong, _run_all(wrong, STOCK_PATIENCE), strict=True))
    return list(outcomes.values())


def on_streamsrv(programs, *flags, server=STREAMSRV):
    # By default, a very busy server would leave some programs to containerd.
    flags = ["--runtime=cri", f"--cri-listen={SOCKET}", "--cri-fallback=refuse", *flags]
    with TemporaryDirectory() as folder, ServerProcess(Path(folder), *flags, program=server):
        try:
            lab("cri", SOCKET)
            return _run_all(programs, host.TIMEOUT)
        finally:
            lab("cri", RUNTIME_ENDPOINT)
