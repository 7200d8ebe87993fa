"""The processes that serve a session, and what they use."""

import os
import platform
import re
import ssl
import subprocess
from pathlib import Path

from streamsrv import __version__

RUNTIME = ("containerd", "containerd-shim")


def named(*names):
    listing = subprocess.run(["pgrep", "-x", "|".join(names)], capture_output=True).stdout
    return [int(pid) for pid in listing.split()]


def resident_kib(pids):
    texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(re.search(r"Rss:\s*(\d+)", text)[1]) for text in texts)


def cpu_seconds(pids):
    stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
    return sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")


def stolen_seconds():
    """Steal time: how long the average core has waited for the hypervisor."""
    ticks = int(Path("/proc/stat").read_text().split()[8])
    return ticks / os.sysconf("SC_CLK_TCK") / os.cpu_count()


def versions(programs):
    def version(program):
        printed = subprocess.check_output([program, "--version"], text=True)
        return re.search(r"\d+\.\d+\.\d+", printed)[0]

    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": f"{os.cpu_count()} x {model[1] if model else platform.machine()}",
        "linux": platform.release().partition("-")[0],
        "python": platform.python_version(),
        "openssl": ssl.OPENSSL_VERSION.split()[1],
        "streamsrv": __version__,
    } | {program: version(program) for program in programs}
