import socket
import sys

import pytest

from tests.support.node import api, condition

from .support import container, main_status, start, wait_for_event

pytestmark = pytest.mark.lab

QUICK = {"periodSeconds": 1, "failureThreshold": 1, "timeoutSeconds": 20}


def exists(path, **fields):
    return {"exec": {"command": ["test", "-e", str(path)]}, **QUICK, **fields}


def unready(pod):
    return condition(pod, "Ready") == "False" and "running" in main_status(pod)["state"]


def test_readiness_follows_a_command(node, tmp_path):
    name = start(node, container(readinessProbe=exists(flag := tmp_path / "flag")))
    assert "test exited with code 1" in wait_for_event(node, name, "Unhealthy")["message"]
    node.wait_for_pod(name, unready)
    flag.touch()
    node.wait_for_pod(name)
    flag.unlink()
    assert main_status(node.wait_for_pod(name, unready))["restartCount"] == 0


def test_http_and_tcp_probes(node, tmp_path):
    with socket.socket() as holder:  # keeps the number ours, while letting the pod listen on it
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        web = container(
            command=[sys.executable, "-m", "http.server", "-b", "127.0.0.1", str(port)],
            workingDir=str(tmp_path),
            ports=[{"name": "web", "containerPort": port}],
            startupProbe={"tcpSocket": {"port": port}, **QUICK, "failureThreshold": 60},
            readinessProbe={"httpGet": {"port": "web", "path": "/flag"}, **QUICK},
        )
        name = start(node, web)
        assert unready(node.wait_for_pod(name, lambda pod: main_status(pod).get("started")))
        (tmp_path / "flag").touch()
        node.wait_for_pod(name)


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
