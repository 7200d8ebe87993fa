"""Stock kubectl, the real API server and kubelet, and the webhook's file as it was written."""

import json
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPSConnection

import pytest
import yaml

from streamsrv import sync
from streamsrv.client import handoff
from streamsrv.wire.kubeconfig.loading import load_kubeconfig
from tests.client.support import Cli
from tests.server.observing import json_lines
from tests.support.kubectl import Kubectl
from tests.support.lab import lab, stopped
from tests.support.node import api, lab_certificate, registered_node, write_kubeconfig
from tests.support.server import PODS, ServerProcess
from tests.support.tools import LAB, RUNTIME_ENDPOINT
from tests.support.waiting import wait_until
from tests.support.webhook import WebhookProcess

pytestmark = [pytest.mark.lab, pytest.mark.disruptive]

SOCKET = "unix:///run/streamsrv-identity.sock"
RBAC = "/apis/rbac.authorization.k8s.io/v1"
STREAMS = "pods/exec", "pods/attach", "pods/portforward"


def word():
    return secrets.token_hex(6)


class Cluster(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.log = folder, folder / "audit.jsonl"
        self.admin = self.enter_context(Kubectl(LAB / "admin.kubeconfig"))
        self.webhook = self.enter_context(WebhookProcess(folder / "webhook"))
        self.flags = f"--audit-log={self.log}", f"--identity-kubeconfig={self.webhook.kubeconfig}"

    def serve(self):
        flags = "--runtime=cri", f"--cri-listen={SOCKET}", "--builtins", *self.flags
        flags += "--handoff", "--listen=0.0.0.0:0"
        flags += f"--record-dir={self.folder}/casts", "--record-input"
        self.server = self.enter_context(ServerProcess(self.folder / "server", *flags))
        self.enter_context(self.webhook.applied())
        self.callback(lab, "cri", RUNTIME_ENDPOINT)
        lab("cri", SOCKET)
        self.alice, self.bob = self.person("alice"), self.person("bob", "spdy")
        self.wait_for_names()

    def person(self, name, flavour="websocket"):
        (pem := self.folder / f"{name}.pem").write_bytes(lab_certificate(name, ["devs"]))
        user = {"client-certificate": str(pem), "client-key": str(pem)}
        kubeconfig = write_kubeconfig(self.folder / f"{name}.kubeconfig", **user)
        kubectl = self.enter_context(Kubectl(kubeconfig, flavour))
        kubectl.kubeconfig, kubectl.revoke = kubeconfig, self.allow(name, "pods", *STREAMS)
        wait_until(lambda: kubectl.run("exec", "sleeper", "--", "echo", name).returncode == 0)
        return kubectl

    def allow(self, user, *resources):
        """Returns a function that takes it back."""
        name = {"name": f"identity-{word()}"}
        rule = {"apiGroups": [""], "resources": resources, "verbs": ["get", "create"]}
        api("POST", f"{RBAC}/clusterroles", {"metadata": name, "rules": [rule]})
        binding = {"metadata": name, "subjects": [{"kind": "User", "name": user}]}
        binding["roleRef"] = {"kind": "ClusterRole", **name}
        api("POST", f"{RBAC}/clusterrolebindings", binding)
        self.callback(api, "DELETE", f"{RBAC}/clusterroles/{name['name']}")
        self.callback(revoke := lambda: api("DELETE", f"{RBAC}/clusterrolebindings/{name['name']}"))
        return revoke

    def started(self, mark):
        lines = json_lines(self.log)
        return [each for each in lines if each["outcome"] == "started" and mark in each["command"]]

    def line_of(self, kubectl, *flags, mark=None):
        mark = mark or word()
        assert kubectl.output(*flags, "exec", "sleeper", "--", "echo", mark) == f"{mark}\n"
        return self.started(mark)[-1]

    def wait_for_names(self):
        wait_until(lambda: self.line_of(self.alice)["identity"] == "admission", 60)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("identity")) as cluster:
        cluster.serve()
        yield cluster


def who(line):
    return line["identity"], line.get("candidates") or line["user"]


@pytest.mark.parametrize("name", ["alice", "bob"])
def test_exec_attach_and_port_forward_have_the_person(cluster, name):
    kubectl, mark = getattr(cluster, name), word()
    kubectl.output("exec", "-i", "sleeper", "--", "sh", "-s", mark, input=b"echo piped $((6*7))\n")
    [line] = cluster.started(mark)
    uid = api("GET", "/api/v1/namespaces/default/pods/sleeper")["metadata"]["uid"]
    assert (*who(line), line["node"], line["pod_uid"]) == ("admission", name, "real", uid)
    assert line["groups"] == ["devs", "system:authenticated"]
    header = json_lines(cluster.folder / f"casts/{line['id']}.cast")[0]
    assert (who(header), header["groups"]) == (who(line), line["groups"])
    with Cli("none") as cli:
        replayed = cli.output(
            "sessions", "replay", line["id"], f"--state-dir={cluster.server.state}"
        )
    assert replayed == "stdin> echo piped $((6*7))\npiped 42\n"

    known = len(json_lines(cluster.log))
    attach = kubectl.on_terminal("attach", "-it", "shell")
    forward = kubectl.start("port-forward", "web", ":8080")
    assert b"Forwarding" in forward.stdout.readline()
    new = wait_until(lambda: (lines := json_lines(cluster.log)[known:])[1:] and lines)
    assert {(each["verb"], *who(each)) for each in new} == {
        (verb, "admission", name) for verb in ("attach", "portforward")
    }
    attach.kill()
    forward.kill()
    wait_until(lambda: not cluster.server.metric("streamsrv_active_sessions"))


def test_an_impersonated_user_and_a_long_command_are_named(cluster):
    assert who(cluster.line_of(cluster.admin, "--as=bob")) == ("admission", "bob")
    assert who(cluster.line_of(cluster.bob, mark="<" * 100_000)) == ("admission", "bob")


def test_people_who_race_are_never_taken_for_each_other(cluster):
    """What each pipes in is in the recording, and tells who it really was."""

    def run(name):
        getattr(cluster, name).output(
            "exec", "-i", "sleeper", "--", "cat", "-", mark, input=name.encode()
        )

    mark = "/dev/null"
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, ["alice", "bob"] * 12))
    lines = cluster.started(mark)
    assert len(lines) == 24
    for line in lines:
        events = json_lines(cluster.folder / f"casts/{line['id']}.cast")[1:]
        [truth] = [text for _, kind, text in events if kind == "i"]
        assert who(line) in [("admission", truth), ("ambiguous", ["alice", "bob"])]
    assert any(line["identity"] == "ambiguous" for line in lines)


@contextmanager
def denying(cluster, user):
    """A second webhook, which is called beside ours, and fails closed."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        hook = cluster.webhook.configuration["webhooks"][0] | {"failurePolicy": "Fail"}
        hook["clientConfig"] = {"url": f"https://127.0.0.1:{unused.getsockname()[1]}"}
        condition = {"name": "user", "expression": f"request.userInfo.username == '{user}'"}
        rule = {
            "metadata": {"name": "denying"},
            "webhooks": [hook | {"matchConditions": [condition]}],
        }
        text = yaml.safe_dump(cluster.webhook.configuration | rule).encode()
        cluster.admin.output("create", "-f-", input=text)
        try:
            yield
        finally:
            cluster.admin.output("delete", "-f-", input=text)


def upgrade(cluster, port, path):
    """The line of a session by the kubelet's own route, as `nodes/proxy` allows one."""
    tls, known = (
        load_kubeconfig(LAB / "admin.kubeconfig").endpoint().tls,
        len(json_lines(cluster.log)),
    )
    version = "portforward.k8s.io" if "portForward" in path else "v4.channel.k8s.io"
    headers = {"Connection": "Upgrade", "Upgrade": "SPDY/3.1", "X-Stream-Protocol-Version": version}
    with closing(HTTPSConnection("127.0.0.1", port, context=tls, timeout=30)) as connection:
        connection.request("POST", path, headers=headers)
        assert connection.getresponse().status == 101
    [line] = [each for each in json_lines(cluster.log)[known:] if each["outcome"] == "started"]
    return line


def test_a_denied_requests_note_goes_to_nobody_else(cluster):
    carol, unknown = cluster.person("carol"), ("unknown", "cri-socket")

    def is_denied(*words):
        return b"failed calling webhook" in carol.run(*words).stderr

    with denying(cluster, "carol"):
        wait_until(lambda: is_denied("exec", "sleeper", "--", "true"))
        assert is_denied("exec", "sleeper", "--", "echo", "same")
        assert who(cluster.line_of(cluster.bob, mark="same")) == ("ambiguous", ["bob", "carol"])
        assert is_denied("exec", "sleeper", "--", "id")
        assert (
            who(upgrade(cluster, 10250, "/exec/default/sleeper/main?command=id&output=1"))
            == unknown
        )

        proxy = "/api/v1/nodes/real/proxy/portForward/default"
        assert who(upgrade(cluster, 6443, f"{proxy}/sleeper")) == unknown
        assert who(cluster.line_of(cluster.bob)) == ("admission", "bob")
        assert is_denied("port-forward", "web", ":80")
        assert who(upgrade(cluster, 6443, f"{proxy}/web")) == unknown


def test_a_job_is_its_starters(cluster):
    def run(kubectl, *words, **options):
        return kubectl.run("exec", "-i", "sleeper", "--", *words, **options)

    name, script = word(), ["--", "sh", "-c", "echo secret; exec sleep 999"]
    cluster.alice.output(
        "exec", "sleeper", "--", "streamsrv:run", "--detach", "--job", name, *script
    )
    listed = json.loads(run(cluster.bob, "streamsrv:jobs", "--json").stdout)
    assert [who(job) for job in listed if job["name"] == name] == [("admission", "alice")]
    for words in (
        ["attach", name],
        ["wait", name],
        ["kill", name],
        ["rm", name],
        ["run", "--job", name, *script],
    ):
        done = run(cluster.bob, f"streamsrv:{words[0]}", *words[1:])
        assert (done.returncode, done.stdout) == (1, b"")
        assert b"belongs to alice; bob would need the permission to create pods/jobs" in done.stderr
    dave = cluster.person("dave")
    cluster.allow("dave", "pods/jobs")
    wait_until(
        lambda: not dave.run("auth", "can-i", "create", "pods", "--subresource=jobs").returncode
    )
    assert run(dave, "streamsrv:kill", name).returncode == 0
    assert run(cluster.alice, "streamsrv:attach", name).stdout == b"secret\n"


@pytest.mark.parametrize("transport", ["spdy", "websocket"])
def test_a_handoff_has_the_person_and_its_ticket_is_in_no_log(cluster, transport, monkeypatch):
    monkeypatch.setattr(handoff, "PATIENCE", 60)
    client, mark = sync.Client(cluster.alice.kubeconfig, transport=transport, handoff=True), word()
    assert client.run("sleeper", ["sh", "-s", mark], stdin="echo hi; exit 5").exit_code == 5
    [line] = cluster.started(mark)
    assert (*who(line), line["handoff"]) == ("admission", "alice", True)
    assert line["peer"].startswith("192.0.2.1:")
    written = [*LAB.glob("*.log"), cluster.log, cluster.folder / "server/server.log"]
    assert not [path for path in written if b"streamsrv-ticket" in path.read_bytes()]


def test_a_user_who_loses_the_right_loses_the_sessions_and_not_the_job(cluster):
    erin, name = cluster.person("erin"), word()
    script = "--", "sh", "-c", "echo ready; exec sleep 999"
    with Cli(erin.kubeconfig) as cli:
        clients = [
            erin.start("exec", "sleeper", *script),
            cli.start("exec", "--reconnect=5m", f"--job={name}", "sleeper", *script),
            cli.start("exec", "--handoff", "sleeper", *script),
        ]
        other = cluster.bob.start("exec", "sleeper", *script, "his")
        assert [client.stdout.readline() for client in (*clients, other)] == [b"ready\n"] * 4
        assert {line["user"] for line in cluster.started(script[-1])} == {"erin", "bob"}
        assert any(line.get("handoff") for line in cluster.started(script[-1]))
        erin.revoke()
        for client in clients:
            assert client.wait(120)
            assert b"erin has lost the permission to create pods/exec" in client.stderr.read()
        listed = json.loads(
            cli.output("sessions", "list", "--json", f"--state-dir={cluster.server.state}")
        )
    assert sorted((each["user"], each["verb"]) for each in listed) == [
        ("bob", "exec"),
        ("erin", "job"),
    ]
    cluster.admin.output("exec", "sleeper", "--", "streamsrv:kill", name)
    other.kill()


def test_a_handed_off_session_outlives_the_api_server_and_the_kubelet(cluster, monkeypatch):
    monkeypatch.setattr(handoff, "PATIENCE", 60)
    with sync.Client(cluster.alice.kubeconfig, handoff=True).shell("sleeper") as shell:
        assert shell.run(["echo", "before"]).stdout == b"before\n"
        with stopped("kubelet"), stopped("apiserver"):
            assert shell.run(["cat"], stdin=b"x" * 10**6).stdout == b"x" * 10**6
        assert shell.run(["echo", "after"]).stdout == b"after\n"
    wait_until(lambda: cluster.alice.run("exec", "sleeper", "--", "true").returncode == 0, 60)
    cluster.wait_for_names()


def test_with_the_webhook_slow_or_down_exec_works_and_names_nobody(cluster):
    with cluster.webhook.frozen():
        assert who(cluster.line_of(cluster.alice)) == ("unknown", "cri-socket")
    cluster.webhook.kill()
    assert who(cluster.line_of(cluster.alice)) == ("unknown", "cri-socket")
    cluster.webhook.start()
    assert who(cluster.line_of(cluster.bob)) == ("unknown", "cri-socket")
    cluster.wait_for_names()


def test_a_node_of_its_own_names_people_too_and_can_require_that(cluster, tmp_path):
    with registered_node(tmp_path, *cluster.flags, "--require-identity") as node:
        node.run_pods(PODS)
        flag = f"--namespace={node.namespace}"
        for name in "alice", "bob":
            line = cluster.line_of(getattr(cluster, name), flag)
            assert (*who(line), line["node"]) == ("admission", name, node.name)
        direct = cluster.line_of(Kubectl(node.server.kubeconfig), flag)
        assert who(direct) == ("certificate", "streamsrv-client")
        cluster.webhook.kill()
        for kubectl in cluster.alice, cluster.bob:
            done = kubectl.run(flag, "exec", "sleeper", "--", "echo", "ran")
            assert (done.returncode, done.stdout) == (1, b"")
            assert b"cannot tell who you are" in done.stderr
        assert json_lines(cluster.log)[-1]["reason"] == "forbidden"
