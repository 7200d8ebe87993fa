import http.client
import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from streamsrv.wire.kubeconfig.loading import load_kubeconfig
from .tools import ROOT, RUNTIME, RUNTIME_ENDPOINT, STREAMSRV
from .waiting import wait_until

PODS = ROOT / "tests/pods.yaml"
START_TIMEOUT = 60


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

    def wait_for_log(self, text):
        """The server writes its log from a thread, so a line can come after what it reports."""
        wait_until(lambda: text in self.log, what=f"{text!r} in {self._log}")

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
    def workers(self):
        """The pids of the worker processes, oldest first."""
        return self._in_role("worker")

    @property
    def holder(self):
        """The pid of the job holder, if one runs."""
        return next(iter(self._in_role("holder")), None)

    def _in_role(self, role):
        return [pid for pid in _children(self.pid) if _read(pid, "cmdline").endswith(f"\0{role}\0")]

    @property
    def worker(self):
        """The pid of the only worker."""
        (pid,) = self.workers
        return pid

    @property
    def pids(self):
        return [self.pid, *self.workers, *self._in_role("holder")]

    @property
    def memory(self):
        """The resident memory of all the server's processes."""
        found = (re.search(r"VmRSS:\s*(\d+)", _read(pid, "status")) for pid in self.pids)
        return sum(int(match[1]) * 1024 for match in found if match)

    @property
    def descriptors(self):
        return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in self.pids)

    @property
    def children(self):
        """The pods and commands that are children of any of the server's processes."""
        pids = self.pids
        return {child for pid in pids for child in _children(pid)} - set(pids)

    def reload(self):
        """Send SIGHUP, and wait for the outcome. Returns whether it was a success."""

        def outcomes():
            return re.findall(r"(?m)(reloaded$|cannot reload)", self.log)

        known = len(outcomes())
        os.kill(self.pid, signal.SIGHUP)
        return wait_until(lambda: outcomes()[known:], 90, "the reload")[0] == "reloaded"


def _read(pid, name):
    """A file in /proc, or nothing if the process has gone."""
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    return ""


def _children(pid):
    return list(map(int, _read(pid, f"task/{pid}/children").split()))


class ServerProcess(ServerView):
    """`streamsrv serve` on a free port. Leaving its `with` block stops it.

    If it does not become ready, the constructor stops it before it raises.
    """

    def __init__(self, folder, *flags, wait=True, program=STREAMSRV, **popen):
        super().__init__(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self.kubeconfig.unlink(missing_ok=True)
        argv = [*program, "serve", "--listen=127.0.0.1:0", f"--state-dir={self.state}"]
        # The default number of workers depends on the machine.
        argv.append(f"--workers={os.environ.get('SERVER_WORKERS', 1)}")
        if "--runtime=cri" in flags and RUNTIME != "containerd":
            argv.append(f"--runtime-endpoint={RUNTIME_ENDPOINT}")  # a later one takes its place
        argv += flags
        with self._log.open("wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.process = subprocess.Popen(list(map(str, argv)), **streams | popen)
        self.pid = self.process.pid
        if wait:
            try:
                self.wait_ready()
            except BaseException:
                self._shut_down()
                raise

    def wait_ready(self):
        def is_ready_or_gone():
            return self.kubeconfig.exists() or self.process.poll() is not None

        wait_until(is_ready_or_gone, START_TIMEOUT, f"the server to start; see {self._log}")
        assert self.process.poll() is None, self.log
        super().wait_ready()

    def _shut_down(self):
        """Returns the exit code. Signals come before a kill, so that the server stops its pods."""
        self.process.terminate()
        self.process.send_signal(signal.SIGINT)  # a second signal skips the grace period
        try:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(30)
        finally:
            self.process.kill()
        return self.process.wait()

    def stop(self):
        """Shut down with no grace period, and check the exit code and the log."""
        if self.process.poll() is None:
            assert self._shut_down() == 0, self.log
        assert "Traceback" not in self.log, self.log

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
