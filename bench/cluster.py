"""What a cluster's users get: kubectl through the API server and the kubelet, and long logs."""

import re
import statistics
import subprocess
from contextlib import contextmanager

from tests.support.kubectl import Kubectl
from tests.support.lab import lab
from tests.support.tools import LAB, RUNTIME_ENDPOINT
from tests.support.waiting import wait_until
from .client import check
from .pods import scratch_pod
from .report import KUBELET, SERVER, Row
from .switch import kubelet_on_switch
from .workloads import MiB, Stopwatch

KUBELET_PORT = 10250
SIZE = 256  # MiB
LOG_LINES = 1_000_000


@contextmanager
def _started(kubectl, pod, script):
    """kubectl, once its shell waits for a line. Its start-up is measured by `exec_true`."""
    argv = "exec", "-i", pod, "--", "sh", "-c", f"echo; read _; {script}"
    with kubectl.start(*argv, bufsize=0) as process:
        check(process.stdout.read(1), b"\n")
        yield process
        check(process.wait(), 0)


def download(kubectl, pod):
    # It waits for our EOF, since the kubelet cuts the output of a command that has exited.
    script, left = f"dd if=/dev/zero bs=1M count={SIZE} 2> /dev/null; cat", SIZE * MiB
    with _started(kubectl, pod, script) as process:
        buffer = bytearray(MiB)
        with Stopwatch() as watch:
            process.stdin.write(b"\n")
            while left > 0 and (size := process.stdout.readinto(buffer)):
                left -= size
        check((left, process.communicate()[0]), (0, b""))
    return SIZE / watch.seconds


def upload(kubectl, pod):
    script, block = "dd of=/dev/null bs=1M iflag=fullblock; true", bytes(MiB)
    with _started(kubectl, pod, script) as process, Stopwatch() as watch:
        process.stdin.write(b"\n")
        for _ in range(SIZE):
            check(process.stdin.write(block), MiB)
        report = process.communicate()[1]
    check(re.findall(rb"\d+\+\d+ records in", report), [b"%d+0 records in" % SIZE])
    return SIZE / watch.seconds


def exec_true(kubectl, pod):
    def once():
        with Stopwatch() as watch:
            argv = [*kubectl.argv, "exec", pod, "--", "true"]
            subprocess.run(argv, env=kubectl.env, check=True)  # a timeout would make it poll
        return watch.seconds * 1e3

    return statistics.median(once() for _ in range(5))


def through_the_cluster(endpoints, folder, pod, rounds):
    """Stock kubectl over SPDY, with the kubelet on each of the CRI `endpoints` in turn."""
    rows = {
        download: Row("kubectl download, under the kubelet", "MiB/s", 1.1, 1.3),
        upload: Row("kubectl upload, under the kubelet", "MiB/s", 1, 1.3),
        exec_true: Row("kubectl exec true, under the kubelet", "ms", 0.9, 1.1),
    }
    with (
        Kubectl(LAB / "admin.kubeconfig", "spdy") as kubectl,
        kubelet_on_switch(folder / "switch.sock") as switch,
    ):
        for workload, row in rows.items():
            for name, endpoint in [*endpoints.items()] * 2 * rounds:
                switch.turn_to(endpoint)
                wait_until(lambda: kubectl.run("exec", pod, "--", "true").returncode == 0)
                row.samples[name].append(workload(kubectl, pod))
    return rows.values()


@contextmanager
def _without_log_rotation():
    config = LAB / "kubelet.yaml"
    original = config.read_text()
    try:
        config.write_text(f"{original}containerLogMaxSize: 1Gi\n")
        lab("cri", RUNTIME_ENDPOINT)
        yield
    finally:
        config.write_text(original)
        lab("cri", RUNTIME_ENDPOINT)


def _read_log(kubeconfig, pod, query):
    """The number of lines, and the end of the log. kubectl asks the server's kubelet route."""
    path = f"/containerLogs/default/{pod}/main?{query}"
    log = Kubectl(kubeconfig).output("get", "--raw", path)
    return log.count("\n"), log[-8:]


def long_logs(our_kubeconfig, folder, rounds):
    admin, last = (LAB / "admin.kubeconfig").read_text(), f"{LOG_LINES}\n"
    (folder / "kubelet").write_text(admin.replace("127.0.0.1:6443", f"127.0.0.1:{KUBELET_PORT}"))
    servers = {SERVER: our_kubeconfig, KUBELET: folder / "kubelet"}
    with _without_log_rotation(), scratch_pod(f"seq {LOG_LINES}") as pod:
        wait_until(lambda: _read_log(servers[KUBELET], pod, "tailLines=1") == (1, last), 120)
        for title, query in ("whole", ""), ("with timestamps", "timestamps=true"):
            row = Row(f"A log of {LOG_LINES:,} lines, {title}", "s", 1)
            for name, kubeconfig in [*servers.items()] * rounds:
                with Stopwatch() as watch:
                    check(_read_log(kubeconfig, pod, query), (LOG_LINES, last))
                row.samples[name].append(watch.seconds)
            yield row
