"""Our command against kubectl, each as a whole process, on the stock cluster."""

import os
import shutil
import subprocess
import sys
from random import Random

from tests.support.kubectl import Kubectl
from tests.support.tools import STREAMSRV
from .client import check
from .report import SERVER, Row
from .workloads import Stopwatch

KUBECTL = "kubectl"
FILES = 5000
# The least that any client on trio has to do before its first request
BARE_START = "import gc, os; gc.disable(); import trio; os._exit(0)"


def _ms(argv):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with Stopwatch() as watch:
        subprocess.run(argv, env=env, check=True, capture_output=True)
    return watch.seconds * 1e3


def measure(kubeconfig, pod, folder, rounds):
    programs = {
        SERVER: [*STREAMSRV, f"--kubeconfig={kubeconfig}"],
        KUBECTL: Kubectl(kubeconfig).argv,
    }
    row = Row("The command line: exec", "ms", 0.25, 0.5, reference=KUBECTL)
    for _ in range(4 * rounds):
        for name, argv in programs.items():
            row.samples[name].append(_ms([*argv, "exec", pod, "--", "true"]))
        row.samples["limit: importing trio"].append(_ms([sys.executable, "-c", BARE_START]))
    yield row

    (source := folder / "small-files").mkdir()
    for number in range(FILES):
        (source / str(number % 50)).mkdir(exist_ok=True)
        (source / str(number % 50) / str(number)).write_bytes(Random(number).randbytes(1000))
    up, down = (
        Row(f"cp of {FILES:,} small files, {way}", "ms", guard, 1, reference=KUBECTL)
        for way, guard in (("up", 0.75), ("down", 0.4))
    )
    for name, argv in [*programs.items()] * rounds:
        up.samples[name].append(_ms([*argv, "cp", source, f"{pod}:/tmp/small-files"]))
        down.samples[name].append(_ms([*argv, "cp", f"{pod}:/tmp/small-files", folder / "back"]))
        check(len([*(folder / "back").glob("*/*")]), FILES)
        shutil.rmtree(folder / "back")
        _ms([*programs[KUBECTL], "exec", pod, "--", "rm", "-r", "/tmp/small-files"])
    yield from (up, down)
