"""Our command with --handoff against stock kubectl on containerd, each as a whole process.

Both go through the lab's API server and kubelet, and have a pipe for stdin and for stdout.
"""

import os
import re
import subprocess

from streamsrv import sync
from tests.support.kubectl import Kubectl
from tests.support.tools import LAB, RUNTIME_ENDPOINT, STREAMSRV
from tests.support.waiting import wait_until
from . import machine
from .client import check
from .inpod import ms_each
from .report import SERVER, Row
from .switch import kubelet_on_switch
from .workloads import BULK, MiB, Stopwatch

KUBECTL = "kubectl"
_PIPES = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)


def download(start):
    # It waits for our EOF, since the kubelet cuts the output of a command that has exited.
    with start(f"dd if=/dev/zero bs=1M count={BULK} 2> /dev/null; cat") as process:
        buffer, left = bytearray(MiB), BULK * MiB
        while left > 0 and (size := process.stdout.readinto(buffer)):
            left -= size
        check((left, *process.communicate(), process.returncode), (0, b"", b"", 0))


def upload(start):
    with start("dd of=/dev/null bs=1M iflag=fullblock 2>&1; true") as process:
        block = bytes(MiB)
        for _ in range(BULK):
            check(process.stdin.write(block), MiB)
        report, errors = process.communicate()
    check((re.findall(rb"\d+\+\d+ records in", report), errors), ([b"%d+0 records in" % BULK], b""))


def measure(server, socket, folder, pod, rounds):
    """`server` has its relay at `socket`. A fallback writes to stderr, and so fails the run."""
    admin = LAB / "admin.kubeconfig"
    kubectl, spdy = Kubectl(admin), Kubectl(admin, "spdy")
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    contenders = {
        KUBECTL: ([*kubectl.argv, "exec"], kubectl.env, RUNTIME_ENDPOINT),
        "kubectl over SPDY": ([*spdy.argv, "exec"], spdy.env, RUNTIME_ENDPOINT),
        SERVER: ([*STREAMSRV, "exec", f"--kubeconfig={admin}", "--handoff"], env, socket),
    }

    def turn_to(endpoint):
        switch.turn_to(endpoint)
        wait_until(lambda: kubectl.run("exec", pod, "--", "true").returncode == 0)

    def sample(workload, argv, env):
        def start(script):
            words = [*argv, "-i", pod, "--", "sh", "-c", script]
            return subprocess.Popen(words, env=env, bufsize=0, **_PIPES)

        before = machine.cpu_seconds(relays), machine.cpu_seconds(server.pids)
        with Stopwatch() as watch:
            workload(start)
        spent = (machine.increase(each, machine.cpu_seconds(each)) * 1024 / BULK for each in before)
        return BULK / watch.seconds, *spent

    with kubelet_on_switch(folder / "handoff-switch.sock") as switch:
        relays = machine.named("kube-apiserver", "kubelet")
        for workload in download, upload:
            title = f"Handoff: {workload.__name__}"
            rate = Row(title, "MiB/s", 2, 3, reference=KUBECTL)
            cpu = Row(f"{title}, CPU of the API server and the kubelet", "s/GiB", limit=0.3)
            own = Row(f"{title}, CPU of streamsrv on the node", "s/GiB")
            for name, (argv, env, endpoint) in [*contenders.items()] * rounds:
                turn_to(endpoint)
                for row, value in zip((rate, cpu, own), sample(workload, argv, env), strict=True):
                    row.samples[name].append(value)
            own.samples = {SERVER: own.samples[SERVER]}
            yield from (rate, cpu, own)

        row = Row("Handoff: a shell's commands", "a second")
        for name, endpoint in [("stock", RUNTIME_ENDPOINT), (SERVER, socket)] * rounds:
            turn_to(endpoint)
            tickets = server.metric('streamsrv_sessions_total{outcome="completed"')
            with sync.Client(admin, handoff=name == SERVER).shell(pod) as shell:
                row.samples[name].append(1000 / ms_each(shell.run, 200))
                asked = server.metric('streamsrv_sessions_total{outcome="completed"') - tickets
                check(asked, name == SERVER)
        yield row
