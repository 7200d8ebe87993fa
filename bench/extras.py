"""Measurements that have no guard: the best possible speeds, and the server's other costs."""

import filecmp
import os
import socket
import statistics
import subprocess
from dataclasses import replace

import grpc

from tests.support.kubectl import Kubectl
from tests.support.tools import RUNC_ROOT
from . import workloads
from .client import check, skip
from .workloads import BULK, MiB, Stopwatch

_COPIED = 256  # MiB


def bare_tls(target, context):
    """MiB/s from a Python process that does nothing but write to a TLS socket."""
    block = bytes(256 * 1024)

    def send():
        with context.wrap_socket(listener.accept()[0], server_side=True) as sock:
            for _ in range(BULK * MiB // len(block)):
                sock.sendall(block)

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        workloads.processes([send]),
        replace(target, port=listener.getsockname()[1]).connect() as sock,
        Stopwatch() as watch,
    ):
        skip(sock, BULK * MiB)
    return BULK / watch.seconds


def bare_runc_exec(container):
    def once():
        with Stopwatch() as watch:
            subprocess.run(["runc", f"--root={RUNC_ROOT}", "exec", container, "true"], check=True)
        return watch.seconds * 1e3

    return statistics.median(once() for _ in range(20))


def kubectl_cp(kubeconfig, pod, folder):
    """Seconds into the pod, and out of it. A copy that fails or differs raises `Truncated`."""
    original, copy = folder / "original", folder / "copy"
    if not original.exists():
        original.write_bytes(os.urandom(_COPIED * MiB))
    times = []
    with Kubectl(kubeconfig) as kubectl:
        for source, target in (original, f"{pod}:/tmp/copied"), (f"{pod}:/tmp/copied", copy):
            with Stopwatch() as watch:
                done = kubectl.run("cp", str(source), str(target), timeout=300)
            check(done.returncode and done.stderr, 0)
            times.append(watch.seconds)
    check(filecmp.cmp(original, copy, shallow=False), True)
    copy.unlink()
    return times


def cri_latency(endpoint):
    """The median and the 99th percentile, in ms, of the call that a kubelet makes most."""

    def once():
        with Stopwatch() as watch:
            check(bool(call(b"", timeout=30)), True)
        return watch.seconds * 1e3

    with grpc.insecure_channel(endpoint) as channel:
        call = channel.unary_unary("/runtime.v1.RuntimeService/ListContainers")
        cuts = statistics.quantiles((once() for _ in range(500)), n=100)
    return cuts[49], cuts[98]
