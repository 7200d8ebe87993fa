"""`--pods`: what a file may look like, what is honoured, and what an error says."""

import json
import re

import pytest
import yaml

from streamsrv.errors import ConfigError
from streamsrv.runtime.local.manifests import load_manifests
from tests.support.kubectl import Kubectl
from tests.support.waiting import wait_until


def pod(name="a", spec=None, **container):
    containers = [{"name": "main", "command": ["true"], **container}]
    spec = {"containers": containers, **(spec or {})}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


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


def test_what_kubectl_prints_is_accepted(load):
    printed = pod(image="nginx", resources={}, env=None, spec={"nodeName": "elsewhere"})
    printed["metadata"]["creationTimestamp"] = None
    assert len(load(yaml.safe_dump(printed | {"status": {"phase": "Running"}}))) == 1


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
        ({"kind": "Deployment"}, "document 2: kind is 'Deployment', but only a Pod can be run"),
        ("text", "document 2 is not a Pod manifest"),
    ],
)
def test_an_error_names_the_file_the_pod_and_the_field(load, broken, message):
    with pytest.raises(ConfigError, match=rf"pods\.yaml: .*{re.escape(message)}"):
        load(yaml.safe_dump_all([pod("first"), broken]))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("pods.yaml", "kind: Pod\n\tspec: {}\n", "line 2"),
        ("pods.json", '{"kind": "Pod",\n"spec": }', "line 2"),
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
