"""The chart and its agents, against the lab's API server. `make vm-test` runs them on a host."""

import json
import secrets
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import trio
import yaml

from streamsrv import __version__
from streamsrv.cli.install import _parse_serve_flags
from streamsrv.common.errors import Refused, StreamError
from streamsrv.install.agent import Agent, HelmRelease, uninstall_release
from streamsrv.install.paths import IDENTITY_KUBECONFIG
from streamsrv.server.webhook.admission import configuration
from streamsrv.wire.apiclient import ApiClient
from streamsrv.wire.kubeconfig.loading import load_contexts, load_kubeconfig
from streamsrv.wire.kubeconfig.section import Section
from tests.support.kubectl import Kubectl
from tests.support.tools import LAB, ROOT, TOOLS

CHART = ROOT / "deploy/chart"
pytestmark = pytest.mark.lab


def helm(*words):
    argv = [TOOLS / "helm/bin/helm", *words]
    return subprocess.run(argv, capture_output=True, text=True, timeout=120)


def render(tmp_path, *words, **values):
    (tmp_path / "values.json").write_text(json.dumps({"image": "image:1", **values}))
    return helm("template", "name", CHART, "--values", tmp_path / "values.json", *words)


def install_flags(done):
    assert not done.returncode, done.stderr
    [agent] = [each for each in yaml.safe_load_all(done.stdout) if each["kind"] == "DaemonSet"]
    arguments = agent["spec"]["template"]["spec"]["containers"][0]["args"]
    [flags] = [each.partition("=")[2] for each in arguments if each.startswith("--install-flags")]
    return json.loads(flags.replace("$$", "$"))  # as the kubelet does


def test_the_values_become_flags_that_the_server_takes(tmp_path):
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__
    log = '/var/log/a "b" $(NODE).jsonl'
    values = {"auditLog": log, "recordDir": "/casts", "toolbox": True, "builtins": True}
    flags = install_flags(render(tmp_path, **values, extraFlags=["--max-jobs=7"], bypass=False))
    assert flags[: flags.index("--")] == ["--timeout=3m", "--no-bypass"]
    settings = _parse_serve_flags(flags[flags.index("--") + 1 :])
    assert (settings.audit_log, settings.record_dir) == (Path(log), Path("/casts"))
    assert (settings.builtins, settings.max_jobs) == (True, 7)
    assert (settings.record_retention, settings.record_total) == (30 * 86400, 2**31)
    assert settings.identity_kubeconfig == IDENTITY_KUBECONFIG
    assert (settings.handoff, settings.listen) == (False, "127.0.0.1:10350")
    assert "auditlog" in render(tmp_path, auditlog="/misspelt").stderr


def test_handoff_opens_the_port_and_needs_built_in_commands(tmp_path):
    flags = install_flags(render(tmp_path, builtins=True, handoff=True))
    settings = _parse_serve_flags(flags[flags.index("--") + 1 :])
    assert (settings.handoff, settings.listen) == (True, ":10350")
    assert "handoff needs built-in" in render(tmp_path, builtins=False, handoff=True).stderr


def test_each_replica_is_called_as_the_webhook_alone_would_be(tmp_path):
    def of_kind(kind, **values):
        objects = yaml.safe_load_all(render(tmp_path, builtins=False, **values).stdout)
        return [each for each in objects if each["kind"] == kind]

    def rules(found):
        return sorted(
            json.dumps(hook | {"name": "", "clientConfig": ""}, sort_keys=True) for hook in found
        )

    assert of_kind("StatefulSet") == []
    assert [each["spec"]["replicas"] for each in of_kind("StatefulSet", recordDir="/casts")] == [2]
    [chart] = of_kind("ValidatingWebhookConfiguration", auditLog="/log")
    assert rules(chart["webhooks"]) == rules(configuration("", b"")["webhooks"] * 2)


@pytest.mark.disruptive  # other tests make admission rules
def test_the_operator_must_choose_if_a_rule_can_see_execs(tmp_path):
    def policy(resource):
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["*"]}
        spec = {"matchConstraints": {"resourceRules": [rule | {"resources": [resource]}]}}
        return {
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "ValidatingAdmissionPolicy",
            "metadata": {"name": "chart"},
            "spec": spec | {"validations": [{"expression": "true"}]},
        }

    def webhook(resource):
        rule = {"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["CONNECT"]}
        hook = {"name": "a.b.c", "admissionReviewVersions": ["v1"], "sideEffects": "None"}
        hook |= {"failurePolicy": "Ignore", "clientConfig": {"url": "https://127.0.0.1:1"}}
        return {
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "ValidatingWebhookConfiguration",
            "metadata": {"name": "chart"},
            "webhooks": [hook | {"rules": [rule | {"resources": [resource]}]}],
        }

    assert "cannot be seen from here" in render(tmp_path).stderr
    admin = Kubectl(LAB / "admin.kubeconfig")
    harmless = policy("pods"), configuration("https://127.0.0.1:1", b"")
    for rule in *harmless, policy("pods/exec"), webhook("*/*"):
        admin.output("create", "-f-", input=(text := json.dumps(rule).encode()))
        try:
            done = render(tmp_path, "--dry-run=server")
            if rule in harmless:
                assert "--builtins" in install_flags(done)
            else:
                assert f"{rule['kind']}/chart; set builtins" in done.stderr
                chosen = render(tmp_path, "--dry-run=server", builtins=False)
                assert "--builtins" not in install_flags(chosen)
        finally:
            admin.output("delete", "-f-", input=text)


class Fleet:
    """A release without its DaemonSet, and an agent with the chart's rights for each of its nodes.

    In place of a host, each has a function that labels its node as `streamsrv install` does.
    """

    def __init__(self, folder):
        self.name, self.folder = f"chart-{secrets.token_hex(3)}", folder
        self.admin = Kubectl(LAB / "admin.kubeconfig")
        self.changes, self.broken, self.nodes = [], set(), []

    def apply(self, image, selector=None, at_once=1):
        values = f"image={image},builtins=false,auditLog=/log,nodesAtOnce={at_once}"
        values += f",nodeSelector.pool={selector}" if selector else ""
        done = helm("template", self.name, CHART, "--namespace=default", f"--set={values}")
        left_out = "DaemonSet", "Job", "StatefulSet", "ValidatingWebhookConfiguration"
        objects = [o for o in yaml.safe_load_all(done.stdout) if o["kind"] not in left_out]
        self.objects = yaml.safe_dump_all(objects).encode()
        self.admin.output("apply", "-f-", input=self.objects)
        [self.revision] = [o["data"]["revision"] for o in objects if o["kind"] == "ConfigMap"]

    def api(self, account):
        token = self.admin.output("create", "token", f"{self.name}-{account}").strip()
        user = Section({"token": token}, LAB)
        return ApiClient(replace(load_kubeconfig(LAB / "admin.kubeconfig"), user=user).endpoint)

    def agent(self, short, is_ready=True):
        node, root = f"{self.name}-{short}", self.folder / short
        if node not in self.nodes:
            spec = {"taints": [{"key": "fake", "effect": "NoExecute"}]}
            made = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": node}, "spec": spec}
            made["status"] = {"conditions": [{"type": "Ready", "status": str(is_ready)}]}
            self.admin.output("create", "-f-", input=json.dumps(made).encode())
            self.nodes.append(node)
            (root / "etc/streamsrv").mkdir(parents=True)
            (root / "etc/streamsrv/install.json").touch()

        async def run_on_host(words):
            self.changes.append(f"{words[0]} {short}")
            if short in self.broken:
                raise StreamError("it broke")
            labels = [word.removeprefix("--label=") for word in words[1:]]
            self.label(short, *labels or ["streamsrv/release-", "streamsrv/revision-"])

        return Agent(
            api=self.api("agent"),
            release=HelmRelease("default", self.name),
            node=node,
            revision=self.revision,
            install_flags=[],
            uninstall_flags=[],
            ready_file=root / secrets.token_hex(4),
            run_on_host=run_on_host,
            webhook_services=[f"{self.name}-webhook-{number}" for number in (0, 1)],
            host_root=root,
        )

    def label(self, short, *labels):
        self.admin.output("label", "--overwrite", "node", f"{self.name}-{short}", *labels)

    async def steps(self, *agents):
        """Two rounds. Returns what the hosts were asked to do."""
        self.changes = []
        for agent in 2 * agents:
            await agent.step()
        return self.changes

    def events(self, short):
        chosen = f"--field-selector=involvedObject.name={self.name}-{short},source=streamsrv"
        listed = json.loads(self.admin.output("get", "events", chosen, "-ojson"))["items"]
        return [(event["reason"], event["message"]) for event in listed]


@pytest.fixture
def fleet(tmp_path):
    fleet = Fleet(tmp_path)
    yield fleet
    fleet.admin.output("delete", "-f-", input=fleet.objects)
    fleet.admin.output("delete", "node", "--ignore-not-found", *fleet.nodes)


async def test_the_first_failure_stops_the_rest_until_the_release_changes(fleet):
    fleet.apply("image:1")
    a, b, c = map(fleet.agent, "abc")
    fleet.broken = {"b"}
    assert await fleet.steps(a, b, c) == ["install a", "install b"]
    assert [agent.ready_file.exists() for agent in (a, b, c)] == [True, False, False]
    assert fleet.events("b") == [("StreamsrvFailed", "install: it broke")]
    assert await fleet.steps(fleet.agent("a"), fleet.agent("c")) == []  # pods that are made anew

    fleet.broken = set()
    fleet.apply("image:2")
    assert await fleet.steps(a, b, c) == []
    assert await fleet.steps(*map(fleet.agent, "cba")) == ["install c", "install b", "install a"]


async def test_a_node_that_is_joining_takes_no_turn_until_it_is_ready(fleet):
    fleet.apply("image:1")
    with pytest.raises(StreamError, match="to be Ready"):
        await fleet.steps(fleet.agent("a", is_ready=False))
    assert await fleet.steps(fleet.agent("b")) == ["install b"]


async def test_racing_nodes_get_only_as_many_turns_as_allowed(fleet):
    fleet.apply("image:1", at_once=2)
    fleet.broken = set("abcde")  # so each keeps its turn
    agents = dict(zip("abcde", map(fleet.agent, "abcde"), strict=True))
    async with trio.open_nursery() as nursery:
        for agent in agents.values():
            nursery.start_soon(agent.step)
    assert len(fleet.changes) == 2
    fleet.admin.output("delete", "node", agents.pop(fleet.changes[0][-1]).node)
    assert len(await fleet.steps(*agents.values())) == 1


async def test_a_node_is_uninstalled_when_it_is_no_longer_selected_or_the_release_goes(fleet):
    fleet.apply("image:1", selector="ours")
    a, b = map(fleet.agent, "ab")
    for short in "ab":
        fleet.label(short, "pool=ours")
    assert await fleet.steps(a, b) == ["install a", "install b"]
    fleet.label("a", "pool-")
    assert await fleet.steps(a, b) == ["uninstall a"]
    fleet.changes = []
    async with trio.open_nursery() as nursery:
        nursery.start_soon(b.run)
        await uninstall_release(fleet.api("uninstall"), b.release)
        nursery.cancel_scope.cancel()
    assert fleet.changes == ["uninstall b"]


async def test_a_bypass_is_one_event_and_an_agent_can_change_no_other_node(fleet):
    fleet.apply("image:1")
    agent = fleet.agent("a")
    (agent.host_root / "run/streamsrv").mkdir(parents=True)
    (agent.host_root / "run/streamsrv/bypassed").touch()
    await fleet.steps(agent, fleet.agent("a"))
    assert [reason for reason, _ in fleet.events("a")] == ["StreamsrvBypassed"]
    replicas = load_contexts(agent.host_root / IDENTITY_KUBECONFIG.relative_to("/"))
    assert len({replica.endpoint().url for replica in replicas}) == 2
    with pytest.raises(Refused, match="forbidden"):
        await agent.api.get(f"/api/v1/namespaces/default/secrets/{fleet.name}-webhook")
    for path in "/api/v1/nodes/real", agent.release.config_map:
        with pytest.raises(Refused, match="forbidden"):
            await agent.api.patch(path, {"metadata": {"labels": {"a": "b"}}})
