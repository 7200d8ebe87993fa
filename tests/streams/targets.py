"""The ways to deploy the server. A test sees a `Target`, and runs unchanged against each."""

import errno
import json
import os
import secrets
import signal
import socket
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path

import pytest
import yaml

from streamsrv.wire.kubeconfig.loading import load_kubeconfig
from tests.support.gvisor import Sandbox
from tests.support.kubectl import Kubectl
from tests.support.node import api, registered_node, unique
from tests.support.oci import bare_containers
from tests.support.server import PODS, ServerProcess, ServerView
from tests.support.tools import FULL_SIZE, LAB, RUNTIME_ENDPOINT, UNDER_KUBELET
from tests.support.waiting import wait_until
from . import host


def scaled(quick, full):
    return full if FULL_SIZE else quick


STALL_TIMEOUT = scaled(2, 10)
COMMON_FLAGS = [f"--forward-stall-timeout={STALL_TIMEOUT}s"]
LOOPBACK = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}
LAB_PODS = "/api/v1/namespaces/default/pods"


def manifest(name, script, policy="Never", labels=None, runtime_class=None, **container):
    image = {"image": "localhost/busybox:lab", "imagePullPolicy": "Never"}
    main = {"name": "main", **image, "command": ["sh", "-c", script], **container}
    spec = {"restartPolicy": policy, "terminationGracePeriodSeconds": 0, "containers": [main]}
    spec |= {"runtimeClassName": runtime_class} if runtime_class else {}
    metadata = {"name": name, "labels": labels or {}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


class Target(ExitStack):
    """Has a pod `sleeper`. Uses the deployment that all tests share, until it needs its own."""

    _pods_path = LAB_PODS

    def __init__(self, kind, folder, flavour="websocket", shared=None):
        super().__init__()
        self.kind = kind
        self.flavour = flavour
        self._folder = folder
        self._shared = shared
        self._flags = []
        self._options = {}
        self._tls = {}

    def configure(self, *flags, **options):
        """Have a server for this test alone. Call it before anything else."""
        self._shared = None
        self._flags += flags
        self._options |= options

    @cached_property
    def server(self):
        """A deployment that fails undoes itself, so the next test can try again in its folder."""
        return self._shared.server if self._shared else self.enter_context(self._deploy())

    @property
    def kubeconfig(self):
        """Where users connect, which is not always the server itself."""
        return self.server.kubeconfig

    def tls(self, alpn="http/1.1"):
        """A client's TLS context for the server itself. Making one costs more than a session."""
        if alpn not in self._tls:
            self._tls[alpn] = load_kubeconfig(self.server.kubeconfig).endpoint().tls
            self._tls[alpn].set_alpn_protocols([alpn])
        return self._tls[alpn]

    @cached_property
    def kubectl(self):
        return self.kubectl_over(self.flavour)

    def kubectl_over(self, flavour):
        return self.enter_context(Kubectl(self.kubeconfig, flavour))

    def run(self, *command, **options):
        return self.kubectl.run("exec", "-i", "sleeper", "--", *command, **options)

    def start(self, script, pod="sleeper", stdin=False, **options):
        """A shell script that is still running when this returns."""
        flags = ["-i"] * stdin
        script = f"echo started; {script}"
        process = self.kubectl.start("exec", *flags, pod, "--", "sh", "-c", script, **options)
        assert host.read(process.stdout, 8) == b"started\n", process.stderr.read()
        return process

    def scratch(self):
        """A new folder in `sleeper`."""
        folder = self.kubectl.sh("mktemp -d").strip()
        self.callback(self.run, "rm", "-r", folder)
        return folder

    def sleep(self):
        return self.enter_context(host.Sleep())

    def shells_with(self, text):
        return host.pids_with(text)

    def start_pod(self, script, **options):
        """Run a shell script as a new pod. Call it before using the server."""
        name = f"test-{secrets.token_hex(4)}"
        self._create(manifest(name, script, **options))
        wait_until(lambda: self.status(name).get("phase", "Pending") != "Pending", 90)
        return name

    def status(self, pod):
        """The pod's status as users see it; empty if there is no such pod."""
        return (self._get(pod) or {}).get("status", {})

    def _get(self, pod):
        answer = self.server.request(f"{self._pods_path}/{pod}", tls=self.tls())
        assert answer.status in (200, 404), answer.body
        return json.loads(answer.body) if answer.status == 200 else None

    def mortal_pod(self):
        """The name of a pod, and a function that kills its container."""
        main = self.sleep()
        return self.start_pod(f"exec {main}"), lambda: os.kill(main.wait_started(), signal.SIGKILL)

    def pod_socket(self, family=socket.AF_INET):
        """Bound to a free port on the loopback of `sleeper`, and not yet listening.

        The port is held in the other address family too. The server dials both, and could
        otherwise reach a socket of another test that has the same number.
        """
        network = (self._shared or self)._network
        (other,) = LOOPBACK.keys() - {family}
        while True:
            sock, twin = (self.enter_context(host.socket_in(network, f)) for f in (family, other))
            sock.bind((LOOPBACK[family], 0))
            sock.settimeout(host.TIMEOUT)
            try:
                twin.bind((LOOPBACK[other], sock.getsockname()[1]))
                return sock
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise

    @cached_property
    def _network(self):
        return self.kubectl.sh("readlink /proc/self/ns/net").strip()

    def _serve(self, *flags):
        flags = [*flags, *COMMON_FLAGS, *self._flags]
        return ServerProcess(self._folder / "server", *flags, **self._options)


class Process(Target):
    """`--runtime process`. Its pods come from a file, so a new pod needs a new server."""

    _pods = PODS

    def _deploy(self):
        return self._serve(f"--pods={self._pods}")

    def _create(self, pod):
        self.configure()
        self._pods = self._folder / "pods.yaml"
        self._pods.write_text(f"{PODS.read_text()}---\n{json.dumps(pod)}")


class Oci(Target):
    """`--runtime oci`, on one container under a bare runc or crun."""

    @contextmanager
    def _deploy(self):
        with bare_containers(self.kind, self._folder) as root:
            flags = "--runtime=oci", f"--runtime-root={root}", f"--oci-binary={self.kind}"
            with self._serve(*flags) as server:
                yield server

    def mortal_pod(self):
        self.configure()
        namespace = self.kubectl.sh("readlink /proc/self/ns/pid").strip()
        return "sleeper", lambda: os.kill(host.init_of(namespace), signal.SIGKILL)


class InLab(Target):
    """Its pods are made through the lab's API server, and run by the lab's kubelet."""

    def _create(self, pod):
        pod["spec"]["nodeName"] = "real"
        api("POST", self._pods_path, pod)
        self.callback(self.delete_pod, pod["metadata"]["name"])

    def delete_pod(self, name):
        api("DELETE", f"{self._pods_path}/{name}", {"gracePeriodSeconds": 1})


class Cri(InLab):
    """`--runtime cri`, beside the lab's kubelet."""

    def _deploy(self):
        via = ["--exec-via=stream"] if self.kind == "stream" else []
        return self._serve("--runtime=cri", f"--runtime-endpoint={RUNTIME_ENDPOINT}", *via)


class InGvisor(Target):
    """What differs for pods whose processes only their sandbox knows. It needs `_sandboxes`."""

    def sleep(self):
        self.server  # noqa: B018  # so that the sandbox outlasts the result
        return self.enter_context(host.SandboxedSleep(self._sandboxes))

    def shells_with(self, text):
        found = (process for box in self._sandboxes() for process in box.processes())
        return [p.pid for p in found if p.argv[0] == "sh" and text in " ".join(p.argv)]


class Runsc(InGvisor, Oci):
    """`--runtime oci`, on one container under a bare runsc."""

    def _sandboxes(self):
        root = (self._shared or self)._folder / "root"
        return [Sandbox(root, file.name.partition("_")[0]) for file in root.glob("*.state")]

    def mortal_pod(self):
        self.configure()
        return "sleeper", lambda: self._sandboxes()[0].stop()


class Gvisor(InGvisor, Cri):
    """`--runtime cri`, with the pods of a namespace in which all have gVisor's RuntimeClass."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._owner, self._own_pods = self._shared or self, []

    @cached_property
    def _namespace(self):
        api("POST", "/api/v1/namespaces", {"metadata": {"name": (name := unique("gvisor"))}})
        self.callback(api, "DELETE", f"/api/v1/namespaces/{name}")
        pod = manifest("sleeper", "sleep inf & wait")  # which reaps orphans
        pod["spec"] |= {"nodeName": "real", "runtimeClassName": "gvisor"}
        api("POST", pods := f"/api/v1/namespaces/{name}/pods", pod)
        wait_until(lambda: api("GET", f"{pods}/sleeper")["status"]["phase"] == "Running", 90)
        return name

    @property
    def _pods_path(self):
        return f"/api/v1/namespaces/{self._owner._namespace}/pods"

    @cached_property
    def kubeconfig(self):
        config = yaml.safe_load(self.server.kubeconfig.read_text())
        config["contexts"][0]["context"]["namespace"] = self._owner._namespace
        (path := self._folder / "kubeconfig").write_text(yaml.safe_dump(config))
        return path

    def _create(self, pod):
        pod["spec"]["runtimeClassName"] = "gvisor"
        super()._create(pod)
        self._own_pods.append(pod["metadata"]["name"])

    def _sandboxes(self):
        namespace = self._owner._namespace
        return [Sandbox.of_pod(name, namespace) for name in ["sleeper", *self._own_pods]]

    def mortal_pod(self):
        pod = self.start_pod("exec sleep inf")
        return pod, lambda: self._sandboxes()[-1].stop()


class UnderKubelet(InLab):
    """The kubelet's runtime. All pytest workers share this server, through the API server."""

    @property
    def kubeconfig(self):
        return LAB / "admin.kubeconfig"

    def _get(self, pod):
        return api("GET", f"{LAB_PODS}/{pod}")

    def _deploy(self):
        pid, _, folder = UNDER_KUBELET.partition(":")
        server = ServerView(Path(folder), int(pid))
        server.wait_ready()
        return nullcontext(server)


class Node(Target):
    """`--register-node`, reached through the lab's API server."""

    @property
    def kubeconfig(self):
        return self._node.kubeconfig

    @cached_property
    def _node(self):
        return self._shared._node if self._shared else self.enter_context(self._register())

    @contextmanager
    def _register(self):
        with registered_node(self._folder, "--builtins", *COMMON_FLAGS, *self._flags) as node:
            node.run_pods(PODS)
            yield node

    def _deploy(self):
        return nullcontext(self._node.server)

    def _get(self, pod):
        return api("GET", f"{self._node.pods}/{pod}")

    def _create(self, pod):
        self._node.create(pod)
        self.callback(api, "DELETE", f"{self._node.pods}/{pod['metadata']['name']}")


KINDS = {
    "process": Process,
    "cri": Cri,
    "stream": Cri,
    "runc": Oci,
    "crun": Oci,
    "gvisor": Gvisor,
    "runsc": Runsc,
    "under-kubelet": UnderKubelet,
    "node": Node,
}
EVERY = set(KINDS)
WITH_PODS = {"process", "cri", "under-kubelet", "node"}  # attach, logs and port-forward too
OWN_PROCESSES = EVERY - {"stream"}  # the server holds the command's pipes, and can signal it
GVISOR = {"gvisor", "runsc"}
# Clients reach the server itself, `sleeper` is in the default namespace, and flags can vary.
DIRECT = EVERY - {"under-kubelet", "node", "gvisor"}
MAIN = WITH_PODS & DIRECT

TRANSPORTS = ["websocket", "spdy"]
EVERY_KUBECTL = [*TRANSPORTS, "old", "newest"]  # for tests in which the client's version matters
ONCE = ["websocket"]  # for tests in which kubectl's transport plays no part


def _is_covered(kind, flavour, pairs):
    """Whether what this case would try is tried by others."""
    kinds = {other for other, _ in pairs}
    if kind == "runc" and kinds >= {"cri", "crun"}:  # runc's exec, and the runtime with no daemon
        return True
    if kind == "crun" and "cri" in kinds and (kind, "spdy") not in pairs:
        return True  # the tests that take both transports try crun's own way to start a command
    # A kind keeps its own kubectl, and leaves the others to its peer.
    own, peer = {
        "runc": ("websocket", "cri"),
        "crun": ("spdy", "cri"),
        "stream": ("spdy", "cri"),
        "node": ("websocket", "under-kubelet"),
        "process": ("websocket", "cri"),
    }.get(kind, (flavour, None))
    return flavour != own and (kind, own) in pairs and (peer, flavour) in pairs


def on(kinds, flavours=TRANSPORTS, without=(), alone=(), always=()):
    """Run a test against these kinds of target, with each flavour of kubectl.

    `without` holds (kind, flavour) pairs to leave out, and `alone` the kinds on which no other
    test may run at the same time. Of gVisor's cases, only `always` runs at less than full size.
    """

    def case(kind, flavour):
        marks = [pytest.mark.lab] * (kind != "process" or flavour == "newest")
        marks += [pytest.mark.under_kubelet] * (kind == "under-kubelet")
        marks += [pytest.mark.containerd] * (kind == "gvisor")
        marks += [pytest.mark.disruptive] * (kind in alone)
        name = kind if flavours is ONCE else f"{kind}-{flavour}"
        return pytest.param((kind, flavour), marks=marks, id=name)

    pairs = [(kind, flavour) for kind in KINDS if kind in kinds for flavour in flavours]
    pairs = [pair for pair in pairs if pair not in without]
    if not FULL_SIZE:
        pairs = [pair for pair in pairs if pair[0] not in GVISOR or pair == always]
        pairs = [pair for pair in pairs if not _is_covered(*pair, pairs)]
    cases = [case(*pair) for pair in pairs]
    return pytest.mark.parametrize("target", cases, indirect=True)
