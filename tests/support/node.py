"""A `streamsrv serve --register-node` in the lab's cluster."""

import secrets
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import cache

import httpx
import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from streamsrv.certs import issue
from streamsrv.wire.kubeconfig.loading import load_kubeconfig
from .server import ServerProcess
from .tools import LAB, STREAMSRV
from .waiting import wait_until

NODE_IP = "127.0.0.1"


def unique(prefix):
    return f"{prefix}-{secrets.token_hex(4)}"


@cache
def _admin():
    endpoint = load_kubeconfig(LAB / "admin.kubeconfig").endpoint()
    transport = httpx.HTTPTransport(verify=endpoint.tls, limits=httpx.Limits(keepalive_expiry=1))
    return httpx.Client(base_url=endpoint.url, transport=transport, trust_env=False, timeout=30)


def api(method, path, body=None, **query):
    """A call to the lab's API server as its administrator. None stands for 404."""
    kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
    headers = {"Content-Type": f"application/{kind}"}
    response = _admin().request(method, path, json=body, params=query, headers=headers)
    if response.status_code == 404:
        return None
    assert response.is_success, response.text
    return response.json()


def condition(obj, kind):
    conditions = obj["status"].get("conditions", []) if obj else []
    return next((c["status"] for c in conditions if c["type"] == kind), None)


def write_kubeconfig(path, **user):
    """Write a kubeconfig for the lab's cluster, with `user` as the fields of its user."""
    config = yaml.safe_load((LAB / "admin.kubeconfig").read_text())
    config["users"][0]["user"] = user
    path.write_text(yaml.safe_dump(config))
    return path


class LabNode:
    """A node's name, a namespace of the same name for its pods, and its server once started.

    Leaving the `with` block stops the server and deletes the pods, the Node and the namespace.
    """

    def __init__(self, folder, program=STREAMSRV):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.name = self.namespace = unique("node")
        self.server, self._program = None, program
        self.pods = f"/api/v1/namespaces/{self.namespace}/pods"
        # The administrator's kubeconfig, with that namespace as its default.
        self.kubeconfig = folder / "admin.kubeconfig"
        config = yaml.safe_load((LAB / "admin.kubeconfig").read_text())
        config["contexts"][0]["context"]["namespace"] = self.namespace
        self.kubeconfig.write_text(yaml.safe_dump(config))
        api("POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace}})

    def launch(self, *flags):
        """Start the server, and wait for nothing."""
        node = ["--register-node", f"--node-name={self.name}", f"--node-ip={NODE_IP}"]
        flags = "--runtime=process", *node, f"--client-ca={LAB / 'ca.crt'}", *flags
        self.server = ServerProcess(self.folder, *flags, wait=False, program=self._program)

    def start(self, *flags):
        """Start with ready-made certificates, so that nothing needs approval; wait until Ready."""
        pem = self.folder / "node.pem"
        pem.write_bytes(lab_certificate(f"system:node:{self.name}", ["system:nodes"]))
        user = {"client-certificate": str(pem), "client-key": str(pem)}
        self.launch(
            f"--cluster-kubeconfig={write_kubeconfig(self.folder / 'node.kubeconfig', **user)}",
            f"--tls-cert={LAB / 'server.crt'}",
            f"--tls-key={LAB / 'server.key'}",
            *flags,
        )
        self.wait_ready()

    def wait_ready(self):
        self.server.wait_ready()
        self.wait_for_log("pods for this node")
        assert condition(self.get(), "Ready") == "True"

    def wait_for_log(self, text):
        server = self.server
        with suppress(AssertionError):  # the next one shows the log
            wait_until(lambda: text in server.log or server.process.poll() is not None, 60)
        assert text in self.server.log, self.server.log

    def get(self):
        return api("GET", f"/api/v1/nodes/{self.name}")

    def create(self, pod):
        """Assign a Pod manifest to this node, in its namespace."""
        metadata = pod["metadata"] | {"namespace": self.namespace}
        spec = pod["spec"] | {"nodeName": self.name}
        return api("POST", self.pods, {"metadata": metadata, "spec": spec})

    def pod(self, name):
        return api("GET", f"{self.pods}/{name}")

    def wait_for_pod(self, name, holds=lambda pod: condition(pod, "Ready") == "True", timeout=60):
        def look():
            return (pod := self.pod(name)) and holds(pod) and pod

        try:
            return wait_until(look, timeout)
        except AssertionError:
            raise AssertionError(f"{self.pod(name)}\n{self.server.log}") from None

    def run_pods(self, path):
        """Create the pods of a YAML file here, and wait until they are ready."""
        pods = [self.create(pod) for pod in yaml.safe_load_all(path.read_text()) if pod]
        for pod in pods:
            self.wait_for_pod(pod["metadata"]["name"])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            if self.server:
                self.server.stop()
        finally:
            selector = f"spec.nodeName={self.name}"
            for pod in api("GET", "/api/v1/pods", fieldSelector=selector)["items"]:
                path = "/api/v1/namespaces/{namespace}/pods/{name}".format(**pod["metadata"])
                api("DELETE", path, {"gracePeriodSeconds": 0})
            api("DELETE", f"/api/v1/nodes/{self.name}")
            api("DELETE", f"/api/v1/namespaces/{self.namespace}")


@contextmanager
def registered_node(folder, *flags):
    """A node that is Ready, and that the API server can reach."""
    with LabNode(folder) as node:
        node.start(*flags)
        yield node


def lab_certificate(user, groups=(), hosts=(), hours=(-1, 24)):
    """A certificate from the lab's CA and its key, as PEM, valid between those hours from now."""
    ca = x509.load_pem_x509_certificate((LAB / "ca.crt").read_bytes())
    ca_key = serialization.load_pem_private_key((LAB / "ca.key").read_bytes(), None)
    key, (start, end) = issue.new_key(), (datetime.now(UTC) + timedelta(hours=h) for h in hours)
    builder = x509.CertificateBuilder(
        ca.subject, issue.subject(user, groups), key.public_key(), x509.random_serial_number()
    )
    if hosts:
        builder = builder.add_extension(issue.alternative_names(hosts), critical=False)
    certificate = builder.not_valid_before(start).not_valid_after(end).sign(ca_key, hashes.SHA256())
    return issue.certificate_pem(certificate) + issue.key_pem(key)
