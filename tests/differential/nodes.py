"""Running many programs on the lab's node: as it comes, and with streamsrv under its kubelet."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.streams import host
from tests.support.kubectl import Kubectl
from tests.support.lab import lab
from tests.support.server import ServerProcess
from tests.support.tools import LAB, RUNTIME_ENDPOINT, STREAMSRV
from .comparing import UNINTENDED, describe, judge
from .pods import new_pod
from .running import run

SOCKET = "unix:///run/streamsrv-differential.sock"
AT_ONCE = 24  # they mostly wait
STOCK_PATIENCE = 3  # seconds. If it is too short, a program that was the same counts as intended


def _kubectl(transport):
    kubectl = Kubectl(LAB / "admin.kubeconfig", transport)
    kubectl.env["GOGC"] = "off"  # which saves a fifth of the processor time of a short run
    return kubectl


def _run_all(programs, kind, patience):
    with new_pod(kind) as pod, ThreadPoolExecutor(AT_ONCE) as threads:
        return list(threads.map(lambda p: run(p, _kubectl(p.transport), pod, patience), programs))


def on_stock(programs, kind="runc"):
    """A program that goes wrong here is printed and run once more; under streamsrv, never.

    Now and then containerd loses the EOF of an empty stdin, or the end of the output.
    """
    outcomes = dict(zip(programs, _run_all(programs, kind, STOCK_PATIENCE), strict=True))
    wrong = [p for p in programs if UNINTENDED in judge(p, outcomes[p], p.truth)]
    for p in wrong:
        print(f"Wrong on the stock node, so run again: {describe(p, stock=outcomes[p])}\n")
    if wrong:
        outcomes.update(zip(wrong, _run_all(wrong, kind, STOCK_PATIENCE), strict=True))
    return list(outcomes.values())


def on_streamsrv(programs, *flags, kind="runc", server=STREAMSRV):
    # By default, a very busy server would leave some programs to containerd.
    flags = ["--runtime=cri", f"--cri-listen={SOCKET}", "--cri-fallback=refuse", *flags]
    with TemporaryDirectory() as folder, ServerProcess(Path(folder), *flags, program=server):
        try:
            lab("cri", SOCKET)
            return _run_all(programs, kind, host.TIMEOUT)
        finally:
            lab("cri", RUNTIME_ENDPOINT)
