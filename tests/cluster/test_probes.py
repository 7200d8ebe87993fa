import select
import socket
import sys

import pytest

from streamsrv.server.unix.listeners import find_listener
from tests.support.node import api, condition
from tests.support.waiting import wait_until
from .support import QUICK, container, events, main_status, start, wait_for_event

pytestmark = pytest.mark.lab


def exists(path, **fields):
    return {"exec": {"command": ["test", "-e", str(path)]}, **QUICK, **fields}


def unready(pod):
    return condition(pod, "Ready") == "False" and "running" in main_status(pod)["state"]


def test_readiness_follows_a_command(node, tmp_path):
    env = [{"name": "FLAG", "value": str(flag := tmp_path / "flag")}]
    name = start(node, container(readinessProbe=exists("$(FLAG)"), env=env))
    assert "test exited with code 1" in wait_for_event(node, name, "Unhealthy")["message"]
    node.wait_for_pod(name, unready)
    flag.touch()
    node.wait_for_pod(name)
    flag.unlink()
    assert main_status(node.wait_for_pod(name, unready))["restartCount"] == 0


def test_http_and_tcp_probes(node, port, tmp_path):
    web = container(
        command=[sys.executable, "-m", "http.server", "-b", "127.0.0.1", str(port)],
        workingDir=str(tmp_path),
        ports=[{"name": "web", "containerPort": port}],
        startupProbe={"tcpSocket": {"port": port}, **QUICK, "failureThreshold": 60},
        readinessProbe={"httpGet": {"port": "web", "path": "/é flag?a=%20", "host": "localhost"}},
    )
    web["readinessProbe"] |= QUICK
    name = start(node, web)
    assert unready(node.wait_for_pod(name, lambda pod: main_status(pod).get("started")))
    (tmp_path / "é flag").touch()
    node.wait_for_pod(name)
    api("DELETE", f"{node.pods}/{name}")


def test_no_probe_passes_by_a_socket_that_is_not_the_pods(node, port):
    containers = [
        container(name=f"{kind}-{how.lower()}", **{f"{kind}Probe": {how: {"port": port}, **QUICK}})
        for kind in ("startup", "readiness", "liveness")
        for how in ("tcpSocket", "httpGet")
    ]
    with socket.create_server(("127.0.0.1", port)) as other:
        name = start(node, *containers, restartPolicy="Never")

        def has_failed(pod):
            states = [c["state"] for c in pod["status"].get("containerStatuses", [])]
            return sum("terminated" in state for state in states) == 4

        def refusals():
            return [e for e in events(node, name) if "not by a process of this" in e["message"]]

        wait_until(lambda: len(refusals()) == len(containers))
        statuses = node.wait_for_pod(name, has_failed)["status"]["containerStatuses"]
        assert not any(status["ready"] for status in statuses)
        assert not select.select([other], [], [], 0)[0]  # it was not even connected to
    api("DELETE", f"{node.pods}/{name}")


def test_a_daemon_of_another_container_passes_a_probe_and_ends_with_the_pod(node, port):
    daemon = container(f"busybox httpd -p 127.0.0.1:{port}; sleep inf", "daemon")
    main = container(readinessProbe={"tcpSocket": {"port": port}, **QUICK})
    node.wait_for_pod(name := start(node, main, daemon))
    api("DELETE", f"{node.pods}/{name}")
    wait_until(lambda: node.pod(name) is None and find_listener("127.0.0.1", port) is None)


@pytest.mark.parametrize("kind", ["liveness", "startup"])
def test_a_probe_that_fails_restarts_the_container(node, kind):
    hanging = {"exec": {"command": ["sleep", "inf"]}, **QUICK, "timeoutSeconds": 1}
    name = start(node, container("trap '' TERM; sleep inf", **{f"{kind}Probe": hanging}))
    assert "no answer within 1 s" in wait_for_event(node, name, "Unhealthy")["message"]
    assert f"failed {kind} probe" in wait_for_event(node, name, "Killing")["message"]
    node.wait_for_pod(name, lambda pod: main_status(pod)["restartCount"] > 0)
    api("DELETE", f"{node.pods}/{name}")


def test_readiness_gate(node):
    name = start(node, readinessGates=[{"conditionType": "example.com/gate"}])
    node.wait_for_pod(name, unready)
    opened = {"type": "example.com/gate", "status": "True"}
    api("PATCH", f"{node.pods}/{name}/status", {"status": {"conditions": [opened]}})
    node.wait_for_pod(name)
