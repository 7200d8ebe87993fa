"""As much of a Kubernetes API server as a node needs to join, and to run one pod."""

import base64
import json
import ssl
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from streamsrv.certs import issue
from streamsrv.certs.authority import Authority

POD = {
    "metadata": {"name": "assigned", "namespace": "default", "uid": "1234", "resourceVersion": "1"},
    "spec": {
        "nodeName": "node",
        "restartPolicy": "Always",
        "terminationGracePeriodSeconds": 30,
        "automountServiceAccountToken": False,
        "containers": [
            {"name": "main", "image": "any", "command": ["sh", "-c", "echo $$$$; exec sleep inf"]}
        ],
    },
    "status": {"phase": "Pending"},
}


class ApiServer(ThreadingHTTPServer):
    """Signs every certificate request at once, with the CA in `folder`, within a `with` block."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.signed = []  # certificates, as PEM
        self.callers = set()  # the client certificates presented, as DER
        self.closing = threading.Event()
        folder.mkdir(exist_ok=True)
        Authority(folder).ensure_server(["127.0.0.1"])
        Authority(folder).ensure_client("apiserver")
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=folder / "ca.crt")
        tls.load_cert_chain(folder / "server.crt", folder / "server.key")
        tls.verify_mode = ssl.CERT_OPTIONAL
        self.socket = tls.wrap_socket(self.socket, server_side=True)

    def node_flags(self, folder):
        """The flags with which `streamsrv serve` joins. Its bootstrap kubeconfig is in `folder`."""
        ca = str(self.folder / "ca.crt")
        cluster = {"server": f"https://127.0.0.1:{self.server_port}", "certificate-authority": ca}
        config = {
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": {"token": "bootstrap"}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "current-context": "it",
        }
        (path := folder / "bootstrap.kubeconfig").write_text(json.dumps(config))
        flags = ["--runtime=process", "--register-node", "--node-name=node", "--node-ip=127.0.0.1"]
        return [*flags, f"--bootstrap-kubeconfig={path}", f"--client-ca={ca}"]

    def sign(self, request):
        csr = x509.load_pem_x509_csr(base64.b64decode(request["spec"]["request"]))
        ca = x509.load_pem_x509_certificate((self.folder / "ca.crt").read_bytes())
        ca_key = load_pem_private_key((self.folder / "ca.key").read_bytes(), None)
        holder = SimpleNamespace(public_key=csr.public_key)
        names = [extension.value for extension in csr.extensions]
        certificate = issue.sign(csr.subject, holder, ca.subject, ca_key, timedelta(365), names)
        self.signed.append(issue.certificate_pem(certificate))

    def handle_error(self, request, address):
        """A node that stops in the middle of a request is no error."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02]).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        server, path = self.server, self.path.partition("?")[0]
        server.callers.add(self.connection.getpeercert(binary_form=True))
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        status, answer = 200, body | {"metadata": {"name": "it", "uid": "1"}}
        if path.endswith("/certificatesigningrequests"):
            if self.command == "POST":
                server.sign(body)
            else:
                certificate = base64.b64encode(server.signed[-1]).decode()
                answer["status"] = {"conditions": [{"type": "Approved"}]}
                answer["status"]["certificate"] = certificate
                answer = {"type": "MODIFIED", "object": answer}
        elif "watch=true" in self.path:
            server.closing.wait()
        elif path == "/api/v1/pods":
            answer = {"metadata": {"resourceVersion": "1"}, "items": [POD]}
        elif "/pods/assigned" in path:
            answer = POD
        elif self.command == "GET":
            status = 404
        content = json.dumps(answer).encode() + b"\n"
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PATCH = answer

    def log_message(self, *_):
        pass
