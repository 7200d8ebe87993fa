"""`streamsrv pods`, `port-forward --stdio`, and kubectl's flags for finding a server and a pod."""

import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

from tests.streams.targets import LAB_PODS, manifest
from tests.streams.tcp import receive
from tests.support.kubectl import Kubectl
from tests.support.node import api, unique
from tests.support.tools import STREAMSRV
from tests.support.waiting import wait_until
from .support import TRANSPORTS


def without_age(table):
    return [line.split()[:-1] for line in table.splitlines()]


def test_pods_are_listed_as_by_kubectl(cli, server):
    kubectl = Kubectl(server.kubeconfig)
    for flags in [], ["-A"], ["-n", "shop", "-l", "app=pair"]:
        ours, theirs = cli.output("pods", *flags), kubectl.output("get", "pods", *flags)
        assert without_age(ours) == without_age(theirs) and "Running" in ours
    ours, theirs = cli.output("pods", "-A", "-ojson"), kubectl.output("get", "po", "-A", "-ojson")
    assert json.loads(ours)["items"] == json.loads(theirs)["items"]
    assert cli.output("pods", "-o", "name") == "pod/shell\npod/sleeper\n"
    assert cli.run("pods", "-l", "app=none").stderr == b"No pods found in default.\n"


@pytest.mark.lab
def test_pods_of_a_stock_cluster_in_pages(lab_cli):
    flags = "-A", "-l", "!app", "-o", "wide"
    script = "from streamsrv.client import podlist; podlist._PAGE = 2; import streamsrv.__main__"
    lab_cli.argv = [STREAMSRV[0], "-c", script]
    rows = [line.split() for line in lab_cli.output("pods", *flags).splitlines()]
    assert rows[0][:4] == ["NAMESPACE", "NAME", "READY", "STATUS"]
    assert {"shell", "sleeper", "web"} <= {row[1] for row in rows if "real" in row}


def test_a_state_dir_finds_the_server(cli, server, tmp_path):
    cli.env["KUBECONFIG"] = "/no/such"
    assert "sleeper" in cli.output("--state-dir", server.state, "pods")
    assert "has a server been run with it" in cli.error("pods", "--state-dir", tmp_path)


async def test_server_token_and_authority_need_no_kubeconfig(gateway, server, tmp_path):
    flags = f"--server=https://127.0.0.1:{gateway.port}", "--token=secret"
    ca = f"--certificate-authority={server.state}/ca.crt"
    for kubeconfig in "", "/dev/null", str(server.kubeconfig):
        env = {"HOME": str(tmp_path), "KUBECONFIG": kubeconfig}
        await trio.run_process([*STREAMSRV, *flags, "pods", ca], env=env, capture_stdout=True)
        assert "Authorization: Bearer secret" in gateway.heads.pop()


def test_a_token_replaces_the_kubeconfigs_certificate(cli):
    assert "rejected the credentials" in cli.error("pods", "--token=wrong")


def test_a_request_timeout(cli):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        server = f"--server=https://127.0.0.1:{mute.getsockname()[1]}"
        assert "did not answer within 0.2 s" in cli.error("pods", server, "--request-timeout=200ms")
    assert cli.output("exec", "--request-timeout=0", "sleeper", "--", "echo") == "\n"


@pytest.mark.lab
def test_waiting_for_a_pod_to_run(lab_cli):
    pod = manifest(name := unique("late"), "sleep inf")
    pod["spec"].pop("nodeName", None)
    api("POST", LAB_PODS, pod | {"spec": pod["spec"] | {"schedulerName": "nobody"}})
    assert "not running within 0.3 s" in lab_cli.error("logs", "--pod-running-timeout=300ms", name)
    waiting = lab_cli.start("exec", "--pod-running-timeout=2m", name, "--", "echo", "up")
    binding = {"metadata": {"name": name}, "target": {"name": "real"}}
    api("POST", f"{LAB_PODS}/{name}/binding", binding)
    assert waiting.communicate(timeout=120) == (b"up\n", b"")
    api("DELETE", f"{LAB_PODS}/{name}")


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("pod_ends_first", [False, True])
@pytest.mark.sampled
def test_stdio_passes_a_half_close_each_way(cli, transport, pod_ends_first):
    data = random.Random(1).randbytes(5_000_000)

    def serve():
        with listener.accept()[0] as sock:
            if pod_ends_first:
                sock.sendall(data)
                sock.shutdown(socket.SHUT_WR)
            got = receive(sock)
            if not pod_ends_first:
                sock.sendall(data)
            return got

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(60)
        served, port = pool.submit(serve), listener.getsockname()[1]
        client = cli.start("port-forward", f"--transport={transport}", "--stdio", "sleeper", port)
        early = client.stdout.read() if pod_ends_first else b""
        late, errors = client.communicate(data, timeout=60)
        assert (client.returncode, errors) == (0, b"")
        assert early + late == data == served.result()


@pytest.mark.lab
@pytest.mark.parametrize("transport", ["auto", "spdy"])
def test_stdio_to_a_stock_cluster(lab_cli, transport):
    flags = "port-forward", f"--transport={transport}", "--stdio", "web"
    assert lab_cli.output(*flags, 8080, input=b"GET /none HTTP/1.0\r\n\r\n").startswith("HTTP/1.")
    assert "port 9 failed" in lab_cli.error(*flags, 9)


def test_job_logs_gives_the_output_so_far(cli):
    script = "echo out; echo err >&2; exec sleep inf"
    cli.output(
        "exec", "--detach", "--job", name := unique("job"), "sleeper", "--", "sh", "-c", script
    )
    wait_until(lambda: cli.run("job", "logs", "sleeper", name).stderr)
    for _ in "running", "killed":
        done = cli.run("job", "logs", "sleeper", name)
        assert (done.returncode, done.stdout, done.stderr) == (0, b"out\n", b"err\n")
        cli.run("job", "kill", "sleeper", name)
