import http.client
import os
import re
import signal
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

from streamsrv.client.config import load_kubeconfig

from .tools import ROOT, STREAMSRV
from .waiting import wait_until

PODS = ROOT / "tests/pods.yaml"


class ServerView:
    """A server with its state and its log in `folder`, whoever started it."""

    def __init__(self, folder, pid=None):
        self.pid = pid
        self.state = folder / "state"
        self.kubeconfig = self.state / "kubeconfig"
        self._log = folder / "server.log"

    def wait_ready(self):
        self.endpoint = load_kubeconfig(self.kubeconfig).endpoint()
        self.port = urlsplit(self.endpoint.url).port

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def request(self, path, method="GET", headers=None, body=None, tls=None):
        """One HTTP/1.1 request by the standard library's client; the answer gets a `body`."""
        context = tls or load_kubeconfig(self.kubeconfig).endpoint().tls
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            connection.connect()
            name = self.endpoint.server_name or connection.host
            connection.sock = context.wrap_socket(connection.sock, server_hostname=name)
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            response.body = response.read()
            return response
        finally:
            connection.close()

    def metric(self, name):
        """The sum of the samples whose line starts with `name`."""
        lines = self.request("/metrics").body.decode().splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(name))

    @property
    def memory(self):
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) * 1024

    @property
    def descriptors(self):
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    @property
    def children(self):
        listing = Path(f"/proc/{self.pid}/task/{self.pid}/children")
        return set(map(int, listing.read_text().split()))


class ServerProcess(ServerView):
    """`streamsrv serve` on a free port. Leaving its `with` block stops it."""

    def __init__(self, folder, *flags, wait=True, program=STREAMSRV, **popen):
        super().__init__(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self.kubeconfig.unlink(missing_ok=True)
        argv = [*program, "serve", "--listen=127.0.0.1:0", f"--state-dir={self.state}", *flags]
        with self._log.open("wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.process = subprocess.Popen(list(map(str, argv)), **streams | popen)
        self.pid = self.process.pid
        if wait:
            self.wait_ready()

    def wait_ready(self):
        wait_until(lambda: self.kubeconfig.exists() or self.process.poll() is not None, 60)
        assert self.process.poll() is None, self.log
        super().wait_ready()

    def stop(self):
        """Shut down with no grace period, and check the exit code and the log."""
        if self.process.poll() is None:
            self.process.terminate()
            self.process.send_signal(signal.SIGINT)  # a second signal skips the grace period
            try:
                assert self.process.wait(30) == 0, self.log
            finally:
                self.process.kill()
        assert "Traceback" not in self.log, self.log

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
