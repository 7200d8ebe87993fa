import pytest

from tests.support.kubectl import Kubectl
from tests.support.lab import stopped
from tests.support.node import api, lab_certificate
from tests.support.waiting import wait_until
from .support import container, echoes, in_phase, rule, start, status, wait_for_event

pytestmark = [pytest.mark.lab, pytest.mark.disruptive]


def test_sessions_and_pods_go_on_without_the_api_server(new_node, account, tmp_path):
    node, gate = new_node, tmp_path / "gate"
    node.start()
    server, user = node.server, account(rule("get", "nodes/pods"))
    job = container(f"until [ -e {gate} ]; do sleep 0.1; done; exit 3")
    node.wait_for_pod(start(node, name="steady"))
    node.wait_for_pod(start(node, job, name="job", restartPolicy="Never"))
    before = node.pod("steady")["status"]["containerStatuses"]
    assert status(server, "/pods", user.bearer) == 200

    with Kubectl(server.kubeconfig) as direct:
        direct.argv.append(f"--namespace={node.namespace}")
        session = direct.start("exec", "-i", "steady", "--", "cat")
        assert echoes(session, b"before")
        with stopped("apiserver"):
            gate.touch()
            node.wait_for_log("cannot follow the node's pods")
            node.wait_for_log(f"cannot report pod {node.namespace}/job")
            assert echoes(session, b"during")
            assert direct.sh("echo new", "steady") == "new\n"
            assert status(server, "/pods", user.bearer) == 200  # from the cache
            assert status(server, "/pods", pem=lab_certificate("new", ["system:masters"])) == 500
        assert echoes(session, b"after")

    node.wait_for_pod("job", in_phase("Failed"))
    assert "code 3" in wait_for_event(node, "job", "Failed")["message"]
    node.wait_for_pod(start(node, name="later"), timeout=120)
    assert Kubectl(node.kubeconfig).sh("echo through", "later") == "through\n"
    assert node.pod("steady")["status"]["containerStatuses"] == before
    api("DELETE", f"{node.pods}/steady")
    wait_until(lambda: node.pod("steady") is None)
