"""`--pods`: what a file may look like, what is honoured, and what an error says."""

import json
import os
import re
import socket

import pytest
import yaml

from streamsrv.common.errors import ConfigError
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.server.runtime.local.manifests import parse_manifest
from streamsrv.server.runtime.local.podfile import load_manifests
from streamsrv.server.runtime.local.runtime import ProcessRuntime
from tests.support.kubectl import Kubectl
from tests.support.waiting import wait_until


def pod(name="a", spec=None, **container):
    containers = [{"name": "main", "command": ["true"], **container}]
    spec = {"containers": containers, **(spec or {})}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


def workload(kind, template=None, **spec):
    spec["template"] = {"metadata": {"labels": {"app": "w"}}, "spec": (template or pod())["spec"]}
    if kind == "CronJob":
        spec = {"schedule": "@daily", "jobTemplate": {"spec": spec}}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": "w"}, "spec": spec}


SECCOMP = {"seccompProfile": {"type": "RuntimeDefault"}}
TWO = [pod("a", args=["é 😀"]), pod("b")]
YAML = yaml.safe_dump_all(TWO, allow_unicode=True)
LIST = {"apiVersion": "v1", "kind": "List", "items": TWO}


@pytest.fixture
def load(tmp_path):
    def load(content, name="pods.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_manifests(tmp_path / name)

    return load


FORMS = {
    "documents.yaml": YAML,
    "empty-documents.yaml": f"---\n# nothing\n---\n{YAML}---\n",
    "windows.yaml": "\ufeff" + YAML.replace("\n", "\r\n"),
    "powershell.yaml": YAML.encode("utf-16"),
    "list.yaml": yaml.safe_dump(LIST),
    "list.json": json.dumps(LIST),
    "pod-list.json": json.dumps(LIST | {"kind": "PodList"}, indent="\t"),
    "array.json": json.dumps(TWO),
    "windows.json": "\ufeff" + json.dumps(LIST, indent=2).replace("\n", "\r\n"),
    "one-after-another.json": "\n".join(map(json.dumps, TWO)),
    "json-by-another-name": json.dumps(LIST, ensure_ascii=False),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_pods(load, name):
    first, second = load(FORMS[name], name)
    assert (first.key, second.key) == (("default", "a"), ("default", "b"))
    assert first.spec.containers[0].args == ["é 😀"]


def test_what_kubectl_prints_is_accepted(load, caplog):
    printed = pod(image="nginx", resources={}, env=None, spec={"nodeName": "elsewhere"})
    printed["metadata"]["creationTimestamp"] = None
    assert len(load(yaml.safe_dump(printed | {"status": {"phase": "Running"}}))) == 1
    assert caplog.messages == []


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet", "DaemonSet", "Job", "CronJob"])
def test_a_workload_runs_as_one_pod_and_other_kinds_are_skipped(load, caplog, kind):
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "w"}}
    foreign = workload("Job") | {"apiVersion": "batch.example/v1"}
    (manifest,) = load(yaml.safe_dump_all([service, workload(kind, parallelism=3), foreign]))
    assert (manifest.key, manifest.metadata.labels) == (("default", "w"), {"app": "w"})
    skipped, ignored, also_skipped = caplog.messages
    assert "skipped Service 'w'" in skipped and "skipped Job 'w'" in also_skipped
    assert ignored.endswith("spec.parallelism") and ("spec.schedule" in ignored) == (
        kind == "CronJob"
    )


@pytest.mark.parametrize("spec", [{"replicas": 0}, {"suspend": True}])
def test_a_workload_that_asks_for_no_pod_gets_none(load, caplog, spec):
    assert load(yaml.safe_dump(workload("Job", **spec))) == []
    assert f"spec.{next(iter(spec))}" in caplog.text


@pytest.mark.parametrize(
    ("manifest", "field"),
    [
        (pod(livenessProbe={"exec": {}}), "spec.containers[0].livenessProbe"),
        (pod(workdir="/"), "spec.containers[0].workdir"),
        (pod(resources={"limits": {"cpu": 1}}), "spec.containers[0].resources"),
        (pod(restartPolicy="Never"), "spec.containers[0].restartPolicy"),
        (pod(volumeMounts=[{"name": "v"}]), "spec.containers[0].volumeMounts"),
        (pod(env=[{"name": "A", "valeu": "b"}]), "spec.containers[0].env[0].valeu"),
        (pod(ports=[{"containerPort": 1, "hostPort": 2}]), "spec.containers[0].ports[0].hostPort"),
        (pod(spec={"activeDeadlineSeconds": 5}), "spec.activeDeadlineSeconds"),
        (pod() | {"labels": {"a": "b"}}, "labels"),
    ],
)
def test_a_field_that_is_not_honoured_is_named(load, caplog, manifest, field):
    load(yaml.safe_dump(manifest))
    (warning,) = caplog.messages
    assert warning.endswith(f"pod 'a': ignored, as unknown or not supported: {field}")


@pytest.mark.lab  # for its root
@pytest.mark.parametrize("tty", [False, True])
@pytest.mark.parametrize(("user", "capabilities"), [(4321, 0), (0, 1 << 10)])
@pytest.mark.sampled
def test_a_security_context_binds_the_pod_and_its_execs(serve, tmp_path, tty, user, capabilities):
    show = "grep -E '^(Uid|Gid|Groups|CapEff|NoNewPrivs)' /proc/self/status > /dev/stdout"
    own = {"runAsUser": user, "allowPrivilegeEscalation": False}
    own["capabilities"] = {"drop": ["ALL"], "add": ["NET_BIND_SERVICE"]}
    shared = {"securityContext": {"runAsUser": 1, "runAsGroup": 30, "fsGroup": 40}}
    bound = pod(
        "a", shared, command=["sh", "-c", f"{show}; sleep inf"], securityContext=own, tty=tty
    )
    (path := tmp_path / "pods.yaml").write_text(yaml.safe_dump(bound))
    kubectl = Kubectl(serve(f"--pods={path}").kubeconfig)
    expected = f"Uid: {f'{user} ' * 4}Gid: {'30 ' * 4}Groups: 30 40 "
    expected += f"CapEff: {capabilities:016x} NoNewPrivs: 1"
    assert kubectl.sh(show, "a").split() == expected.split()
    assert wait_until(lambda: kubectl.output("logs", "a")).split() == expected.split()


def test_a_server_that_is_not_root_refuses_another_user(load, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert load(yaml.safe_dump(pod(securityContext={"runAsUser": 1000, "runAsNonRoot": True})))
    with pytest.raises(ConfigError, match="runAsUser: only a server that is root"):
        load(yaml.safe_dump(pod(securityContext={"runAsUser": 1001})))


def test_a_date_is_text_as_it_is_to_kubectl(load):
    [manifest] = load(yaml.safe_dump(pod(args=["DATE"])).replace("DATE", "2024-01-02"))
    assert manifest.spec.containers[0].args == ["2024-01-02"]


MAIN = "spec.containers[0]"
TWINS = {"initContainers": pod()["spec"]["containers"]}


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (pod(command=None), f"pod 'a': {MAIN}.command: required"),
        (pod(command="sleep 1"), f"pod 'a': {MAIN}.command: Expected `array`"),
        (pod(args=[5]), f"pod 'a': {MAIN}.args[0]: Expected `str`, got `int`; put it in quotes"),
        (pod(args=["\0"]), f"pod 'a': {MAIN}.args[0]: has a NUL"),
        (pod(args=["a", None]), f"pod 'a': {MAIN}.args[1]: Expected `str`"),
        (pod(tty="yes"), f"pod 'a': {MAIN}.tty: Expected `bool`"),
        (pod(env=[{"name": "A=B"}]), f"pod 'a': {MAIN}.env[0].name: not a valid name"),
        (pod(env=[{"name": "A", "valueFrom": {"secretKeyRef": {}}}]), f"{MAIN}.env[0].valueFrom"),
        (pod(spec={"restartPolicy": "Often"}), "pod 'a': spec.restartPolicy: Invalid"),
        (pod(spec={"containers": []}), "pod 'a': spec.containers: Expected `array` of length >= 1"),
        (pod(spec=TWINS), f"pod 'a': {MAIN}.name: 'main' is used twice"),
        (pod("../a"), "pod '../a': metadata.name: not a valid name"),
        (pod(None), "pod number 2: metadata: Object missing required field `name`"),
        (pod("first"), "pod default/first is defined twice"),
        ({"kind": "Deployment"}, "Deployment number 2: spec: required"),
        (workload("Job", pod(args=[5])), f"Job 'w': spec.template.{MAIN}.args[0]: Expected `str`"),
        ("text", "document 2 is not a Kubernetes object"),
        (pod(securityContext={"readOnlyRootFilesystem": True}), "readOnlyRootFilesystem: a local"),
        (pod(securityContext={"runAsUsr": 5}), f"{MAIN}.securityContext: Object contains unknown"),
        (pod(securityContext={"runAsUser": "5"}), f"{MAIN}.securityContext.runAsUser: Expected"),
        (pod(securityContext={"runAsUser": 0, "runAsNonRoot": True}), "securityContext.runAs"),
        (pod(securitycontext={"runAsUser": 5}), f"{MAIN}.securitycontext: securitycontext is"),
        (pod(runAsUser=5), f"{MAIN}.runAsUser: runAsUser is misspelt, or does not belong here"),
        (pod(spec={"securityContext": {"capabilities": {}}}), "spec.securityContext: Object"),
        (pod(spec={"securityContext": SECCOMP}), "spec.securityContext.seccompProfile: a local"),
        (pod(spec={"hostUsers": False}), "spec.hostUsers: a local process cannot be confined"),
        (pod(spec={"runtimeClassName": "gvisor"}), "spec.runtimeClassName: a local process"),
    ],
)
def test_an_error_names_the_file_the_pod_and_the_field(load, broken, message):
    with pytest.raises(ConfigError, match=rf"pods\.yaml: .*{re.escape(message)}"):
        load(yaml.safe_dump_all([pod("first"), broken]))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("pods.yaml", "kind: Pod\n\tspec: {}\n", "line 2"),
        ("pods.json", '{"kind": "Pod",\n"spec": ]', "line 2"),
        ("pods.yaml", yaml.safe_dump(pod("a")) + yaml.safe_dump(pod("b")), "is a --- missing"),
        ("pods.yaml", "&a [*a]", "pods.yaml"),
        ("pods.yaml", b"\xff\x00\xfe", "pods.yaml"),
    ],
)
def test_a_file_that_cannot_be_read_says_where(load, name, content, message):
    with pytest.raises(ConfigError, match=message):
        load(content, name)


def test_a_missing_file_stops_the_server_with_one_line(serve, tmp_path):
    server = serve(f"--pods={tmp_path}/missing.yaml", wait=False)
    assert server.process.wait(60) == 1
    assert server.log == f"Error: {tmp_path}/missing.yaml: No such file or directory\n"


def test_an_empty_file_is_remarked_on(serve, tmp_path):
    (path := tmp_path / "pods.yaml").touch()
    serve(f"--pods={path}").wait_for_log("pods.yaml holds no pods")


def test_the_fields_are_honoured(serve, tmp_path):
    name = {"name": "NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
    fields = pod(
        "fields",
        {"restartPolicy": "Never"},
        command=["sh", "-c", 'echo "$GREETING|$1|$2|$PWD"', "sh"],
        args=["$(NAME)", "$$(NAME)"],
        env=[name, {"name": "GREETING", "value": "hello $(NAME)"}],
        workingDir=str(tmp_path),
    )
    second_try = pod(
        "second-try",
        {"restartPolicy": "OnFailure"},
        command=["sh", "-c", "test -e tried || { touch tried; exit 1; }"],
        workingDir=str(tmp_path),
    )
    failing = pod("failing", {"restartPolicy": "Never"}, command=["false"])
    (path := tmp_path / "pods.yaml").write_text(yaml.safe_dump_all([fields, second_try, failing]))
    server = serve(f"--pods={path}")

    def outcomes():
        return {
            p["metadata"]["name"]: (s["phase"], s["containerStatuses"][0]["restartCount"])
            for p in json.loads(server.request("/pods").body)["items"]
            if (s := p["status"])["phase"] in ("Succeeded", "Failed")
        }

    wait_until(lambda: len(outcomes()) == 3)
    assert outcomes() == {
        "fields": ("Succeeded", 0),
        "second-try": ("Succeeded", 1),
        "failing": ("Failed", 0),
    }
    logs = Kubectl(server.kubeconfig).output("logs", "fields")
    assert logs == f"hello fields|fields|$(NAME)|{tmp_path}\n"


async def test_a_pod_has_its_hostname_and_its_unix_sessions_are_known(tmp_path, nursery):
    index = {"fieldRef": {"fieldPath": "metadata.labels['index']"}}
    named = pod(spec={"hostname": "web-0", "subdomain": "web"}, command=["sleep", "999"])
    named["spec"]["containers"][0]["env"] = [{"name": "INDEX", "valueFrom": index}]
    named["metadata"]["labels"] = {"index": "0"}
    machine = socket.gethostname()
    await nursery.start((runtime := ProcessRuntime(tmp_path, [parse_manifest(named)])).run)
    running = runtime.pod("default", "a")
    [main] = running.containers
    assert runtime.unix_sessions(running) == {int(main.id.removeprefix("process://"))}
    command = ["sh", "-c", 'echo "$HOSTNAME $(uname -n) $INDEX"']
    async with runtime.exec(running, main, command, Stdio()) as process:
        line = await process.stdout.receive_some()
    assert line.decode().split() == ["web-0", machine if os.geteuid() else "web-0", "0"]
    assert socket.gethostname() == machine
