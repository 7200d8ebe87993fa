"""With no flags, a node under streamsrv admits no command that it did not admit before."""

import json

import pytest

from tests.client.support import Cli
from tests.support.lab import lab
from tests.support.node import registered_node
from tests.support.server import PODS
from tests.support.tools import LAB, RUNTIME_ENDPOINT
from tests.support.waiting import wait_until

SOCKET = "unix:///run/streamsrv-admission.sock"
RULE = {
    "apiGroups": [""],
    "apiVersions": ["v1"],
    "operations": ["CONNECT"],
    "resources": ["pods/exec"],
}
POLICY = {
    "ValidatingAdmissionPolicy": {
        "matchConstraints": {"resourceRules": [RULE]},
        "validations": [{"expression": "object.command[0] != 'id'", "message": "no id here"}],
    },
    "ValidatingAdmissionPolicyBinding": {"policyName": "no-id", "validationActions": ["Deny"]},
}


def expect_refusal(kubectl):
    done = kubectl.run("exec", "sleeper", "--", "streamsrv:run", "--", "id")
    assert (done.returncode, done.stdout, b"--builtins" in done.stderr) == (1, b"", True)


@pytest.mark.lab
@pytest.mark.disruptive
def test_under_a_kubelet_built_in_commands_are_off(serve, admin, connect, request):
    common = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "no-id"}}
    items = [{**common, "kind": kind, "spec": spec} for kind, spec in POLICY.items()]
    manifest = json.dumps({"apiVersion": "v1", "kind": "List", "items": items}).encode()
    admin.output("create", "--validate=false", "-f-", input=manifest)
    request.addfinalizer(lambda: admin.output("delete", "-f-", input=manifest))
    server = serve("--runtime=cri", f"--cri-listen={SOCKET}")
    request.addfinalizer(lambda: lab("cri", RUNTIME_ENDPOINT))
    lab("cri", SOCKET)
    wait_until(lambda: b"no id here" in admin.run("exec", "sleeper", "--", "id").stderr)
    for transport in "websocket", "spdy":
        expect_refusal(connect(LAB / "admin.kubeconfig", transport))
        with Cli(LAB / "admin.kubeconfig", f"--transport={transport}") as cli:
            assert "--builtins" in cli.error("exec", "--job=a", "sleeper", "--", "id")
            assert cli.output("exec", "--timeout=1m", "-w/tmp", "sleeper", "--", "pwd") == "/tmp\n"
    direct = connect(server).output("exec", "sleeper", "--", "streamsrv:run", "--", "id", "-u")
    assert direct == "0\n"


@pytest.mark.lab
def test_so_they_are_in_node_mode(connect, tmp_path):
    with registered_node(tmp_path) as node:
        node.run_pods(PODS)
        expect_refusal(connect(node.kubeconfig))
