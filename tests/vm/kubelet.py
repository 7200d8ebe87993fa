"""Static pods, and execs through the kubelet, with a client that shares no code with streamsrv."""

import json
import ssl
import urllib.parse
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import websocket

from .node import TIMEOUT, sh, unit_of, wait_until

ADDRESS = "127.0.0.1:10250"
MANIFESTS = Path("/etc/kubernetes/manifests")
UNVERIFIED = ssl._create_unverified_context()  # the kubelet signs its own certificate
STDIN, STDOUT, STATUS = 0, 1, 3


def get(path):
    url = f"https://{ADDRESS}{path}"
    with urllib.request.urlopen(url, context=UNVERIFIED, timeout=TIMEOUT) as response:
        return json.load(response)


def ready_pods():
    try:
        pods = get("/pods")["items"] or []
    except OSError:  # the kubelet is starting
        return set()
    return {
        pod["metadata"]["name"].removesuffix("-vm")
        for pod in pods
        if any(status["ready"] for status in pod["status"].get("containerStatuses", []))
    }


def wait_for_pods():
    wait_until(lambda: ready_pods() >= {path.stem for path in MANIFESTS.iterdir()})


def add_pod(name, **container):
    container |= {"name": "main", "image": "localhost/busybox:vm", "imagePullPolicy": "Never"}
    spec = {"terminationGracePeriodSeconds": 1, "containers": [container]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
    (MANIFESTS / f"{name}.json").write_text(json.dumps(pod))


class Exec:
    """A command in a pod, started through the kubelet's port as an API server would start it."""

    def __init__(self, pod, command, **streams):
        query = urllib.parse.urlencode({"command": command, "output": 1, **streams}, doseq=True)
        self.socket = websocket.create_connection(
            f"wss://{ADDRESS}/exec/default/{pod}-vm/main?{query}",
            subprotocols=["v4.channel.k8s.io"],
            sslopt={"context": UNVERIFIED},
            timeout=TIMEOUT,
        )
        self.output = ""
        self.status = None

    def receive(self):
        """Take one message, and return whether the session is still open."""
        try:
            message = self.socket.recv()
        except (websocket.WebSocketConnectionClosedException, ConnectionError, ssl.SSLError):
            return False
        if message and message[0] == STDOUT:
            self.output += message[1:].decode()
        elif message[1:] and message[0] == STATUS:
            self.status = json.loads(message[1:])["status"]
        return bool(message) and not self.status

    def finish(self):
        """Return "Success" or "Failure", or None if the session ends with no status."""
        while self.receive():
            pass
        self.socket.shutdown()
        return self.status


def run(pod, script):
    command = Exec(pod, ["sh", "-c", script])
    assert command.finish() == "Success", command.output
    return command.output


class Shell(Exec):
    """An interactive shell. `parent` is the pid of the process that serves it."""

    def __init__(self, pod="plain", tty=True):
        command = ["sh", "-s", uuid.uuid4().hex]
        super().__init__(pod, command, input=1, tty=int(tty))
        assert self.answers()
        self.pid = int(sh(f"pgrep --exact --full '{' '.join(command)}'"))
        self.parent = wait_until(self._adopter)
        self.served_by = unit_of(self.parent)

    def _adopter(self):
        parent = sh(f"ps -o ppid= {self.pid}")
        return sh(f"ps -o comm= {parent} || true") not in ("runc", "") and int(parent)

    def type(self, line):
        self.socket.send_binary(bytes([STDIN]) + line.encode() + b"\n")

    def answers(self):
        self.output = ""
        self.type("echo answer=$((6 * 7))")
        return self._read_until("answer=42")

    @contextmanager
    def answering_pings(self):
        """Read meanwhile, as a client does, or the server would take this one for dead."""
        with ThreadPoolExecutor() as pool:
            reading = pool.submit(self._read_until, "awake=2")
            try:
                yield
            finally:
                self.type("echo awake=$((1 + 1))")
            assert reading.result()

    def _read_until(self, text):
        while text not in self.output:
            if not self.receive():
                return False
        return True

    def exit(self):
        self.type("exit 0")
        assert self.finish() == "Success"


def who_serves():
    """Open a shell and close it. Return the systemd unit that ran it."""
    shell = Shell()
    shell.exit()
    return shell.served_by


def wait_for_exec():
    """Wait out a restart of the kubelet, or its pause before it dials the runtime again."""

    def works():
        try:
            return Exec("plain", ["true"]).finish() == "Success"
        except (OSError, websocket.WebSocketException):
            return False

    wait_until(works)
