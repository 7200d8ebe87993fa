"""The chaos run: under the lab's kubelet, workers are killed, stopped and reloaded at random, while
pods come and go and stock kubectl runs commands through the API server.

Exits 1 if the node is ever not Ready, if a pod fails to start or to go, if a session ends with a
false result, or if anything is left behind. Run it inside the lab.
"""

import json
import os
import random
import signal
import subprocess
import tempfile
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import click

from tests.streams import host
from tests.streams.targets import LAB_PODS, manifest
from tests.support.kubectl import Kubectl
from tests.support.lab import lab
from tests.support.node import api, condition, unique
from tests.support.server import ServerProcess
from tests.support.tools import LAB, RUNTIME_ENDPOINT
from tests.support.waiting import wait_until

SOCKET = "unix:///run/streamsrv-chaos.sock"
_PATIENCE = 90  # for anything that a frozen worker may delay


class Chaos:
    """One run. Each method that takes `chance` is one round of a thread's loop."""

    def __init__(self, server, stack):
        self.over = threading.Event()
        self.counts = Counter()
        self.abandoned = []
        self._server = server
        self._stack = stack
        flavours = "websocket", "spdy"
        self._kubectls = [
            stack.enter_context(Kubectl(LAB / "admin.kubeconfig", f)) for f in flavours
        ]

    def repeat(self, action, seed):
        chance = random.Random(seed)
        try:
            while not self.over.is_set():
                self.counts[action(chance)] += 1
        finally:
            self.over.set()

    def disturb(self, chance):
        self.over.wait(chance.uniform(1, 8))
        kind = chance.choice(["reloads", "reloads", "kills", "kills", "pauses", "freezes"])
        workers = self._server.workers
        if kind == "reloads" or not workers:
            self._server.process.send_signal(signal.SIGHUP)
            return "reloads"
        with suppress(ProcessLookupError):
            worker = os.pidfd_open(workers[-1] if chance.random() < 0.7 else chance.choice(workers))
            try:
                signal.pidfd_send_signal(
                    worker, signal.SIGKILL if kind == "kills" else signal.SIGSTOP
                )
                if kind == "pauses":
                    self.over.wait(chance.uniform(0.5, 4))
                    signal.pidfd_send_signal(worker, signal.SIGCONT)
            finally:
                os.close(worker)
        return kind

    def watch_node(self, chance):
        self.over.wait(0.5)
        if condition(api("GET", "/api/v1/nodes/real"), "Ready") != "True":
            raise AssertionError("the node is not Ready")
        return "looks at the node"

    def churn_pod(self, chance):
        pod = manifest(name := unique("chaos"), "sleep inf")
        pod["spec"]["nodeName"] = "real"
        api("POST", LAB_PODS, pod)
        path = f"{LAB_PODS}/{name}"
        wait_until(
            lambda: condition(api("GET", path), "Ready") == "True", _PATIENCE, f"{name} to run"
        )
        # A command that is still running must not keep its pod from stopping.
        client = chance.choice(self._kubectls).start("exec", name, "--", "sleep", "inf")
        self.over.wait(chance.uniform(0, 3))
        api("DELETE", path, {"gracePeriodSeconds": 1})
        wait_until(lambda: not api("GET", path), _PATIENCE, f"{name} to go")
        client.communicate(timeout=_PATIENCE)
        if client.returncode == 0:
            raise AssertionError(f"`sleep inf` in {name} was reported as a success")
        return "pods"

    def run_command(self, chance):
        data, code = chance.randbytes(int(2 ** chance.uniform(0, 20))), chance.choice([0, 0, 42])
        script = f"cat; sleep {chance.uniform(0, 2):.2f}; echo end; exit {code}"
        kubectl = chance.choice(self._kubectls)
        done = kubectl.run(
            "exec", "-i", "sleeper", "--", "sh", "-c", script, input=data, timeout=_PATIENCE
        )
        if (done.returncode, done.stdout) == (code, data + b"end\n"):
            return "sessions right"
        if done.returncode == 1 and b"rror" in done.stderr:
            return "sessions failed loudly"
        raise AssertionError(
            f"over {kubectl.flavour}, `{script}` gave exit code {done.returncode} and "
            f"{len(done.stdout)} of {len(data) + 4} bytes: {done.stderr}"
        )

    def abandon_command(self, chance):
        """Leave a command that never ends, unless a crash takes its session first."""
        self.abandoned.append(command := self._stack.enter_context(host.Sleep()))
        client = chance.choice(self._kubectls).start("exec", "sleeper", "--", *str(command).split())
        with suppress(subprocess.TimeoutExpired):
            if client.wait(chance.uniform(1, 10)) == 0:
                raise AssertionError(f"`{command}` was reported as a success")
        client.kill()
        client.communicate()
        return "commands abandoned"


def holdings(server):
    scratch = list((server.state / "scratch").resolve().rglob("*"))
    return {
        "workers": len(server.workers),
        "children": len(server.children),
        "descriptors": server.metric("process_open_fds"),
        "scratch files": len(scratch),
        "sessions": server.metric("streamsrv_active_sessions"),
        "tasks": server.metric("streamsrv_tasks"),
        "buffer bytes": server.metric("streamsrv_buffer_bytes"),
    }


def check_nothing_is_left(server, before, audit, abandoned):
    now = {}

    def is_back():
        with suppress(OSError):  # a worker has just exited
            now.update(holdings(server))
            return all(now[name] <= before[name] for name in before)

    try:
        wait_until(is_back, _PATIENCE, "the server to return to where it began")
    finally:
        print("Before:", before, "\nAfter: ", now)
    outcomes, commands = defaultdict(list), set()
    for line in map(json.loads, audit.read_text().splitlines()):
        if line["outcome"] != "refused":
            outcomes[line["id"]].append(line["outcome"])
            commands.add(" ".join(line["command"]))
    if unbalanced := [o for o in outcomes.values() if len(o) != 2 or o[0] != "started"]:
        raise AssertionError(f"sessions without one start and one end: {unbalanced}")
    print("Audit log:", dict(Counter(end for _, end in outcomes.values())))
    # containerd never hangs up a command, so those that fell back to it do not count.
    if left := [str(command) for command in abandoned if str(command) in commands and command.pid]:
        raise AssertionError(f"commands still run: {left}")


def ready_since():
    conditions = api("GET", "/api/v1/nodes/real")["status"]["conditions"]
    return next(each["lastTransitionTime"] for each in conditions if each["type"] == "Ready")


@click.command(help=__doc__)
@click.option("--seconds", default=300, type=click.IntRange(1))
@click.option("--seed", default=0)
def main(seconds, seed):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        audit = Path(folder, "audit.jsonl")
        flags = ["--runtime=cri", f"--cri-listen={SOCKET}", f"--audit-log={audit}"]
        server = stack.enter_context(ServerProcess(Path(folder), *flags, "--cri-fallback=allow"))
        stack.callback(lab, "cri", RUNTIME_ENDPOINT)
        lab("cri", SOCKET)
        before, since, chaos = holdings(server), ready_since(), Chaos(server, stack)
        actions = [chaos.disturb, chaos.watch_node, chaos.churn_pod, chaos.churn_pod]
        actions += [chaos.abandon_command] * 2 + [chaos.run_command] * 4
        with ThreadPoolExecutor(len(actions)) as pool:
            loops = [pool.submit(chaos.repeat, act, f"{seed} {n}") for n, act in enumerate(actions)]
            chaos.over.wait(seconds)
            chaos.over.set()
        print(f"Chaos for {seconds} s:", dict(sorted(chaos.counts.items())))
        for loop in loops:
            loop.result()
        check_nothing_is_left(server, before, audit, chaos.abandoned)
        if ready_since() != since:
            raise AssertionError("the node was not Ready for a moment")
        for name in "cri_calls", "cri_fallbacks", "worker_restarts":
            print(f"streamsrv_{name}_total: {server.metric(f'streamsrv_{name}_total'):.0f}")
        if lost := server.metric('streamsrv_cri_errors_total{code="Unavailable"'):
            raise AssertionError(f"{lost:.0f} of the kubelet's calls found no runtime")


if __name__ == "__main__":
    main()
