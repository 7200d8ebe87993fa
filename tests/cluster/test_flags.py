import subprocess
import sys

import pytest

from streamsrv.certs import kubeconfig
from streamsrv.certs.authority import Authority
from tests.support.server import PODS
from .support import closed_port


@pytest.fixture
def flags(tmp_path):
    """Those of a node whose API server is away."""
    certificate, key = Authority(tmp_path).issue_client("system:node:a")
    ca, config = tmp_path / "ca.crt", tmp_path / "cluster"
    with closed_port() as url:
        config.write_bytes(kubeconfig.render(url, ca.read_bytes(), "a", certificate, key))
        yield {
            "--runtime": "process",
            "--node-name": "a",
            "--node-ip": "127.0.0.1",
            "--client-ca": ca,
            "--cluster-kubeconfig": config,
        }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"--runtime": None}, "add --runtime process"),
        ({"--runtime": "oci"}, "--register-node needs --runtime process"),
        ({"--node-ip": None}, "needs --node-ip"),
        ({"--node-ip": "a.invalid"}, "does not appear to be an IPv4 or IPv6 address"),
        ({"--node-name": "My_Node"}, "must be a lower-case DNS name"),
        ({"--client-ca": None}, "needs --client-ca"),
        ({"--cluster-kubeconfig": None}, "needs either --bootstrap-kubeconfig or"),
        ({"--bootstrap-kubeconfig": "both"}, "needs either --bootstrap-kubeconfig or"),
        ({"--cluster-kubeconfig": "missing"}, "cannot read the kubeconfig missing"),
        ({"--pods": PODS}, "the cluster assigns the pods"),
    ],
)
@pytest.mark.sampled
def test_a_wrong_flag_is_named(serve, flags, change, message):
    given = [f"{flag}={value}" for flag, value in (flags | change).items() if value]
    server = serve("--register-node", *given, wait=False)
    assert server.process.wait(60) in (1, 2)
    assert message in server.log


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        pytest.param("cli.daemon", "streamsrv.server.cluster", id="a server without a cluster"),
        pytest.param(
            "server.cluster.node", "httpx", id="a node, since only the tests install httpx"
        ),
    ],
)
def test_what_is_not_needed_is_not_loaded(module, unwanted):
    check = f"import sys, streamsrv.{module}; sys.exit({unwanted!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
