import re
import ssl
import stat

import pytest
import trio
from cryptography import x509
from cryptography.hazmat.primitives import hashes

from streamsrv.common.errors import Refused
from streamsrv.server.cluster import certificates
from streamsrv.server.cluster.certificates import NodeCertificate, renewal_time
from streamsrv.wire.apiclient import ApiClient
from tests.support.kubectl import Kubectl
from tests.support.node import NODE_IP, api, lab_certificate, write_kubeconfig
from tests.support.tools import LAB
from tests.support.waiting import wait_until
from .support import RBAC, deployed, echoes, start

pytestmark = pytest.mark.lab

REQUESTS = "/apis/certificates.k8s.io/v1/certificatesigningrequests"
NEARLY_OVER = -20, 1  # hours


@pytest.fixture
def kubectl(new_node):
    with Kubectl(new_node.kubeconfig) as kubectl:
        yield kubectl


def bootstrap(node, token):
    kubeconfig = write_kubeconfig(node.folder / "bootstrap", token=token)
    node.launch(f"--bootstrap-kubeconfig={kubeconfig}")


def awaited(node, role, number=1):
    """The name of the `number`th request that the log asks to have approved."""
    pattern = f"the {role} certificate: approve it with `kubectl certificate approve (.+)`"

    def names():
        return list(dict.fromkeys(re.findall(pattern, node.server.log)))[number - 1 :]

    return wait_until(names, 60, f"a request for the {role} certificate")[0]


def store(node, role, hours, name=None):
    path = node.folder / f"state/node/{role}.pem"
    path.parent.mkdir(parents=True, exist_ok=True)
    hosts = [NODE_IP] if role == "serving" else []
    user = f"system:node:{name or node.name}"
    path.write_bytes(lab_certificate(user, ["system:nodes"], hosts, hours))
    return path


def read(path):
    return x509.load_pem_x509_certificate(path.read_bytes())


def served(node):
    pem = ssl.get_server_certificate((NODE_IP, node.server.port))
    return x509.load_pem_x509_certificate(pem.encode())


def bootstrap_rules():
    return deployed("node/rbac.yaml", "ClusterRole")[0]["rules"]


def test_joins_with_a_token_that_has_only_the_deployed_role(new_node, account, kubectl):
    node, token = new_node, account(*bootstrap_rules()).token
    bootstrap(node, token)
    node.wait_ready()
    node.wait_for_pod(pod := start(node))
    assert b"x509" in kubectl.run("exec", pod, "--", "true").stderr  # self-signed so far

    kubectl.output("certificate", "approve", awaited(node, "serving"))
    node.wait_for_log("got a serving certificate")
    assert kubectl.sh("echo hello", pod) == "hello\n"
    files = list((node.server.state / "node").iterdir())
    assert sorted(path.name for path in files) == ["client.pem", "serving.pem"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    assert token not in node.server.log

    node.server.stop()
    bootstrap(node, "expired-by-now")
    node.wait_ready()
    node.wait_for_pod(pod := start(node))
    assert kubectl.sh("echo again", pod) == "again\n"
    assert "waiting for" not in node.server.log


def test_says_what_holds_it_up_and_goes_on_when_that_is_put_right(
    new_node, account, grant, kubectl
):
    node, newcomer = new_node, account()
    bootstrap(node, newcomer.token)
    node.wait_for_log('cannot create resource "certificatesigningrequests"')
    grant(newcomer.user, bootstrap_rules()[0])  # without automatic approval
    kubectl.output("certificate", "deny", awaited(node, "client"))
    node.wait_for_log("ended as Denied")
    kubectl.output("certificate", "approve", awaited(node, "client", 2))
    node.wait_ready()


def test_can_be_stopped_while_it_waits(new_node, account):
    bootstrap(new_node, account(bootstrap_rules()[0]).token)
    awaited(new_node, "client")
    new_node.server.process.terminate()
    assert new_node.server.process.wait(30) == 0
    assert new_node.get() is None


def test_rotates_both_certificates_under_a_live_session(new_node, kubectl):
    node = new_node
    paths = {role: store(node, role, NEARLY_OVER) for role in ("client", "serving")}
    old = {role: read(path) for role, path in paths.items()}
    bootstrap(node, "not-needed")
    node.wait_ready()
    node.wait_for_pod(pod := start(node))
    session = kubectl.start("exec", "-i", pod, "--", "cat")
    assert echoes(session, b"before")
    assert served(node) == old["serving"]

    kubectl.output("certificate", "approve", awaited(node, "client"))
    node.wait_for_log("got a client certificate")
    # The next request shows which certificate the node now presents.
    api("DELETE", f"{REQUESTS}/{awaited(node, 'serving')}")
    request = awaited(node, "serving", 2)
    presented = read(paths["client"]).fingerprint(hashes.SHA256()).hex()
    assert presented in str(api("GET", f"{REQUESTS}/{request}")["spec"]["extra"])
    kubectl.output("certificate", "approve", request)
    node.wait_for_log("got a serving certificate")

    assert all(read(paths[role]).public_key() != old[role].public_key() for role in paths)
    assert served(node) == read(paths["serving"])
    assert echoes(session, b"after")
    assert session.communicate(timeout=30) == (b"", b"")
    assert session.returncode == 0
    node.wait_for_pod(pod := start(node))
    assert kubectl.sh("echo new", pod) == "new\n"


async def test_a_request_can_be_watched_while_the_cluster_changes(new_node, monkeypatch):
    class BusyCluster(ApiClient):
        async def watch(self, *arguments):
            # After this write, the API server's cache of requests is older than etcd.
            api("POST", f"/api/v1/namespaces/{new_node.namespace}/configmaps", config_map)
            try:
                await super().watch(*arguments)
            except Refused as error:
                pytest.fail(str(error))
            done.cancel()

    config_map = {"metadata": {"name": "unrelated"}}
    monkeypatch.setattr(certificates, "_REMINDER_INTERVAL", 4)  # a refusal takes 3 s
    client = BusyCluster.for_node(LAB / "admin.kubeconfig")
    with trio.fail_after(60), trio.CancelScope() as done:
        await NodeCertificate(new_node.folder, new_node.name, [NODE_IP]).obtain(lambda: client)
    assert done.cancelled_caught


def test_the_deployed_binding_has_a_renewal_approved(new_node, create):
    *_, binding = deployed("node/rbac.yaml", "ClusterRoleBinding")
    assert binding["subjects"][0]["name"] == "system:nodes"
    only_this_node = [{"kind": "User", "name": f"system:node:{new_node.name}"}]
    binding |= {"metadata": {"name": new_node.name}, "subjects": only_this_node}
    create(f"{RBAC}/clusterrolebindings", binding)
    store(new_node, "client", NEARLY_OVER)
    bootstrap(new_node, "not-needed")
    new_node.wait_for_log("got a client certificate")
    request = api("GET", f"{REQUESTS}/{awaited(new_node, 'client')}")
    assert request["spec"]["username"] == f"system:node:{new_node.name}"


def test_a_stored_certificate_counts_only_if_it_is_this_nodes_and_still_good(new_node):
    folder = store(new_node, "serving", (-1, 1)).parent
    serving = NodeCertificate(folder, new_node.name, [NODE_IP])
    assert serving.current()
    assert not NodeCertificate(folder, new_node.name, ["127.0.0.2"]).current()
    assert not NodeCertificate(folder, "renamed", [NODE_IP]).current()
    store(new_node, "serving", (-2, -1))
    assert not serving.current()
    serving.store_self_signed()
    assert not serving.current()
    serving.path.write_text("damaged")
    assert not serving.current()


def test_renewal_is_spread_from_70_to_90_percent_of_the_validity():
    certificate = read(LAB / "server.crt")
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    parts = [(renewal_time(certificate) - start) / (end - start) for _ in range(1000)]
    assert 0.7 <= min(parts) < 0.75 and 0.85 < max(parts) <= 0.9
