"""`streamsrv webhook` as a process."""

import json
import signal
import socket
import subprocess
from contextlib import contextmanager

import httpx
import yaml

from streamsrv.wire.kubeconfig.loading import load_kubeconfig
from .kubectl import Kubectl
from .tools import LAB, STREAMSRV
from .waiting import wait_until


def review(user, command=("id",), verb="exec", pod="sleeper", groups=(), **options):
    """What an API server of 1.34 sends, less the fields that nobody reads."""
    request = {"uid": "1", "name": pod, "namespace": "default", "subResource": verb}
    request["userInfo"] = {"username": user, "groups": list(groups)}
    request["object"] = {"command": list(command), "container": "main", **options}
    return {"kind": "AdmissionReview", "apiVersion": "admission.k8s.io/v1", "request": request}


class WebhookProcess:
    """It keeps its port when it is started again. Leaving its `with` block stops it."""

    def __init__(self, folder):
        self.folder = folder
        self.kubeconfig = folder / "identity.kubeconfig"
        # Bound, and never listening, this keeps others from being given the port.
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("127.0.0.1", 0))
        self.port = self._reserved.getsockname()[1]
        self.start()

    def start(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        began = self.log.count("serving on")
        argv = [*STREAMSRV, "webhook", f"--listen=127.0.0.1:{self.port}"]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen([*argv, f"--state-dir={self.folder}"], stderr=log)
        wait_until(lambda: self.log.count("serving on") > began or self.process.poll(), 60)
        assert self.process.poll() is None, self.log
        self.configuration = yaml.safe_load((self.folder / "webhook.yaml").read_text())
        self.url = self.configuration["webhooks"][0]["clientConfig"]["url"]
        self.endpoint = load_kubeconfig(self.kubeconfig).endpoint()

    @property
    def log(self):
        return path.read_text() if (path := self.folder / "log").exists() else ""

    def post(self, body, url=None, headers=None):
        options = {"verify": self.endpoint.tls, "trust_env": False, "timeout": 30}
        return httpx.post(url or self.url, content=json.dumps(body), headers=headers, **options)

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    @contextmanager
    def applied(self):
        """The lab's API server calls it within the block, once it has seen the configuration."""
        admin, file = Kubectl(LAB / "admin.kubeconfig"), self.folder / "webhook.yaml"
        admin.output("apply", "-f", file)
        try:
            yield
        finally:
            admin.output("delete", "-f", file)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._reserved.close()
        if self.process.poll() is None:
            self.process.terminate()
            assert self.process.wait(30) == 0
        assert "Traceback" not in self.log, self.log
