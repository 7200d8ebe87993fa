import pytest
import trio

import streamsrv
from streamsrv.server.cluster.registration import TAINT, NodeRegistration
from streamsrv.wire.apiclient import ApiClient
from tests.support.kubectl import Kubectl
from tests.support.node import NODE_IP, api, condition
from tests.support.tools import LAB
from tests.support.waiting import wait_until
from .support import main_status, start

pytestmark = pytest.mark.lab


def lease(node):
    return api("GET", f"/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{node.name}")


def test_registers_tainted_with_its_address_and_version(node):
    registered = node.get()
    status = registered["status"]
    assert TAINT in registered["spec"]["taints"]
    assert status["addresses"] == [{"type": "InternalIP", "address": NODE_IP}]
    assert status["daemonEndpoints"]["kubeletEndpoint"]["Port"] == node.server.port
    assert status["nodeInfo"]["kubeletVersion"].endswith(f"streamsrv-{streamsrv.__version__}")
    assert lease(node)["metadata"]["ownerReferences"][0]["uid"] == registered["metadata"]["uid"]


async def test_renews_its_lease(new_node, nursery, mock_clock):
    node, client = new_node, ApiClient.for_node(LAB / "admin.kubeconfig")
    await nursery.start(NodeRegistration(client, node.name, NODE_IP, 1).keep_ready)
    before = lease(node)["spec"]["renewTime"]
    mock_clock.jump(10)
    await trio.to_thread.run_sync(wait_until, lambda: lease(node)["spec"]["renewTime"] > before, 60)


@pytest.mark.slow
@pytest.mark.full_size
def test_is_not_ready_after_it_stops_and_ready_again_when_it_returns(new_node):
    node = new_node
    node.start()
    node.wait_for_pod(pod := start(node))
    node.server.stop()
    with Kubectl(node.kubeconfig) as kubectl:
        unknown = "--for=condition=Ready=Unknown"
        kubectl.output("wait", unknown, f"node/{node.name}", "--timeout=120s", timeout=150)
        assert "NotReady" in kubectl.output("get", "node", node.name)
        node.wait_for_pod(pod, lambda pod: condition(pod, "Ready") == "False")

        node.start()  # on another port
        assert [c["type"] for c in node.get()["status"]["conditions"]] == ["Ready"]
        assert main_status(node.wait_for_pod(pod))["restartCount"] == 1
        assert kubectl.sh("echo back", pod) == "back\n"


def test_taints_and_labels_a_node_that_was_made_for_it(new_node):
    api("POST", "/api/v1/nodes", {"metadata": {"name": new_node.name}})
    new_node.launch(f"--cluster-kubeconfig={LAB / 'admin.kubeconfig'}")
    new_node.wait_ready()
    assert TAINT in new_node.get()["spec"]["taints"]
    labels = new_node.get()["metadata"]["labels"]
    assert (labels[TAINT["key"]], labels["kubernetes.io/hostname"]) == ("true", new_node.name)


def test_leaves_a_kubelets_node_alone(new_node):
    status = {"nodeInfo": {"containerRuntimeVersion": "containerd://2.0.0"}}
    api("POST", "/api/v1/nodes", {"metadata": {"name": new_node.name}, "status": status})
    new_node.launch(f"--cluster-kubeconfig={LAB / 'admin.kubeconfig'}")
    assert new_node.server.process.wait(60) == 1
    assert "belongs to a kubelet with containerd://2.0.0" in new_node.server.log
    assert "addresses" not in new_node.get()["status"]
    assert lease(new_node) is None
