"""The processes that serve a session, and what they use."""

import os
import platform
import re
import ssl
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from streamsrv import __version__

RUNTIME = ("containerd", "containerd-shim")
_GONE = (FileNotFoundError, ProcessLookupError)


def named(*names):
    listing = subprocess.run(["pgrep", "-x", "|".join(names)], capture_output=True).stdout
    return [int(pid) for pid in listing.split()]


def server_processes(pid):
    """A server's process, and its descendants that run the same program, such as its workers.

    The commands of sessions are its children too, but the benchmark runs no Python in a pod.
    """
    program, found = os.readlink(f"/proc/{pid}/exe"), [pid]
    for parent in found:
        for task in Path(f"/proc/{parent}/task").glob("*"):
            for child in _read(task / "children").split():
                with suppress(*_GONE):
                    if os.readlink(f"/proc/{child}/exe") == program:
                        found.append(int(child))
    return found


def _read(path):
    """A file in /proc, or nothing if its process has ended."""
    try:
        return Path(path).read_text()
    except _GONE:
        return ""


def memory_kib(pids, field="Pss"):
    """Each process's memory. PSS divides a shared page among its users, so it can be summed."""
    texts = {pid: _read(f"/proc/{pid}/smaps_rollup") for pid in pids}
    pattern = re.compile(rf"^{field}:\s*(\d+)", re.MULTILINE)
    return {pid: int(pattern.search(text)[1]) for pid, text in texts.items() if text}


def total_mib(pids):
    return sum(memory_kib(pids).values()) / 1024


def unshared_mib(pids):
    """About what `total_mib` would be if no other process used the same libraries."""
    resident, private = memory_kib(pids, "Rss"), memory_kib(pids, "Anonymous")
    libraries = max(resident[pid] - private[pid] for pid in private)
    return (sum(memory_kib(pids, "Pss_Anon").values()) + libraries) / 1024


def socket_mib():
    """What the kernel holds in the TCP buffers of the whole machine."""
    pages = re.search(r"TCP:.* mem (\d+)", Path("/proc/net/sockstat").read_text())[1]
    return int(pages) * os.sysconf("SC_PAGE_SIZE") / 2**20


def installed_mib():
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**20


def cpu_seconds(pids):
    """Each process's CPU time so far, without its children's."""
    seconds = {}
    for pid in pids:
        with suppress(OSError):  # it has ended
            seconds[pid] = time.clock_gettime(~pid << 3 | 2)  # as clock_getcpuclockid(3) names it
    return seconds


def increase(before, after):
    """The sum of what each process gained between two readings.

    A process that shrank counts as zero. containerd and its shims return old garbage to the system
    at times of their own, which would otherwise be credited to whatever is being measured.
    """
    return sum(max(amount - before.get(pid, 0), 0) for pid, amount in after.items())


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
