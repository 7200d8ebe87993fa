"""What the process runtime makes of a pod."""

import json
import os
import signal

import pytest

from tests.support.kubectl import Kubectl
from tests.support.waiting import wait_until
from . import host
from .targets import manifest


@pytest.fixture
def serve_pods(serve, tmp_path):
    def start(*pods, **options):
        (path := tmp_path / "pods.yaml").write_text("\n---\n".join(map(json.dumps, pods)))
        server = serve(f"--pods={path}", **options)
        return server, Kubectl(server.kubeconfig)

    return start


def cells(kubectl, pod):
    return kubectl.output("get", "pod", pod, "--no-headers").split()[1:4]


def test_restart_policies(serve_pods, tmp_path):
    fails_once = f"[ -e {tmp_path}/tried ] || {{ touch {tmp_path}/tried; exit 1; }}"
    _, kubectl = serve_pods(
        manifest("always", "true", "Always"),
        manifest("on-failure", fails_once, "OnFailure"),
        manifest("never", "exit 3", "Never"),
        manifest("unstartable", "", "Never", command=["no-such-program"]),
    )
    wait_until(lambda: int(cells(kubectl, "always")[2]) >= 2)
    wait_until(lambda: cells(kubectl, "on-failure") == ["0/1", "Completed", "1"])
    assert cells(kubectl, "never") == ["0/1", "Error", "0"]
    assert cells(kubectl, "unstartable") == ["0/1", "StartError", "0"]
    assert "no-such-program" in kubectl.output("get", "pod", "unstartable", "-o", "yaml")
    assert '"exitCode": 3' in kubectl.output("get", "pod", "never", "-o", "json")


def test_children_inherit_nothing_from_a_server_that_was_started_carelessly(serve_pods, tmp_path):
    def mangle_signals():
        for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGTTOU):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])

    report = "grep -E 'Sig(Blk|Ign)' /proc/self/status; ls /proc/${$}/fd; pwd; env; echo end"
    variables = [{"name": "GREETING", "value": "hello"}]
    pod = manifest("p", f"{report}; exec sleep inf", env=variables, workingDir=str(tmp_path))
    with open("/dev/null") as extra:
        _, kubectl = serve_pods(
            pod,
            env=os.environ | {"SECRET_TOKEN": "secret"},
            pass_fds=[extra.fileno()],
            preexec_fn=mangle_signals,
        )
    wait_until(lambda: kubectl.output("logs", "p").endswith("end\n"))
    with kubectl:
        terminal = kubectl.on_terminal("exec", "-it", "p", "--", "sh", "-c", report)
        assert terminal.finish() == 0
    for output in (kubectl.output("logs", "p"), kubectl.sh(report, "p"), terminal.screen.decode()):
        words = output.split()
        assert host.signal_masks(output) == [0, 0]
        assert words[4:8] == ["0", "1", "2", str(tmp_path)]
        assert {"GREETING=hello", "HOSTNAME=p"} <= set(words)
        assert "SECRET_TOKEN" not in output


def test_several_containers(serve_pods):
    pod = manifest("p", "echo first; sleep inf")
    (first,) = pod["spec"]["containers"]
    pod["spec"]["containers"] += [first | {"name": "side", "command": ["echo"], "args": ["second"]}]
    pod["spec"]["initContainers"] = [{"name": "init", "command": ["echo", "before"]}]
    server, kubectl = serve_pods(pod)
    wait_until(lambda: kubectl.run("logs", "p", "--all-containers").stdout.count(b"\n") == 3)
    assert kubectl.output("logs", "p", "-c", "init") == "before\n"
    assert kubectl.output("logs", "p", "-c", "side") == "second\n"
    status = json.loads(server.request("/api/v1/namespaces/default/pods/p/log").body)
    assert status["message"].endswith("must be specified for pod p, choose one of: [main side]")


def test_a_container_that_has_not_started(serve_pods):
    pod = manifest("p", "true")
    pod["spec"]["initContainers"] = [{"name": "init", "command": ["sleep", "inf"]}]
    server, kubectl = serve_pods(pod)
    assert cells(kubectl, "p") == ["0/1", "Init:0/1", "0"]
    answer = server.request("/containerLogs/default/p/main")
    assert answer.status == 400
    assert answer.body == b'container "main" in pod "p" is waiting to start: PodInitializing'


def test_what_commands_left_running_ends_with_their_container(target):
    pod, kill = target.mortal_pod()
    earlier, recent = target.sleep(), target.sleep()
    script = f"set -m; trap '' HUP; {earlier} &"
    terminal = target.kubectl.on_terminal("exec", "-it", pod, "--", "sh", "-c", script)
    assert terminal.finish() == 0
    target.kubectl.sh(f"sleep 1; {recent} > /dev/null 2>&1 &", pod)
    assert earlier.wait_started() and recent.wait_started()
    kill()
    earlier.wait_ended()
    recent.wait_ended()


def test_containers_end_with_the_server_or_else_at_its_next_start(serve_pods, tmp_path):
    with host.Sleep() as job:
        pod = manifest("p", f"trap '' TERM; {job} & wait")
        killed, _ = serve_pods(pod, folder=tmp_path / "one")
        orphan = job.wait_started()
        killed.process.kill()
        killed.process.wait()
        server, _ = serve_pods(pod, folder=tmp_path / "one")
        assert job.wait_started() != orphan
        server.stop()
        assert not job.pid
