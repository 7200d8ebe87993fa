"""kubectl and our client, given the same command lines and kubeconfigs on a stock cluster."""

import json
import os
import re
import shlex
import subprocess
from contextlib import ExitStack

import click
import pytest
import yaml

from streamsrv.cli import main
from tests.streams.targets import manifest
from tests.support.kubectl import Kubectl
from tests.support.node import api, condition, unique
from tests.support.tools import LAB, ROOT, STREAMSRV
from tests.support.waiting import wait_until
from .test_cp import tree

pytestmark = pytest.mark.lab

COMMANDS = "exec", "attach", "cp", "logs", "port-forward"
ECHO = "exec one -- echo hi"
# A line, and the exit code that both give. They must print the same, and make the same files.
# `config` has the contexts `admin`, which is the current one, `lost` and `plugin`.
CASES = [
    ("exec one -- sh -c 'echo out; exit 3'", 3),
    ("exec -i -q pod/one -- cat", 0),
    ("exec --stdin=1 --tty=false --quiet=true one -- cat", 0),
    ("exec -it one -- cat", 0),
    ("exec pair -- sh -c 'echo ${WHO}'", 0),
    ("exec pair -c first -- sh -c 'echo ${WHO}'", 0),
    ("exec pair --container=none -- true", 1),
    ("exec deploy/two --pod-running-timeout=1m -- sh -c 'echo ${WHO}'", 0),
    ("exec one -- nothing", 1),
    ("exec none -- true", 1),
    ("-n default exec sleeper -- hostname", 0),
    ("attach -iq --tty=false --container main --pod-running-timeout 1m once-$WHO", 0),
    ("cp --retries=1 -c first pair:etc/passwd copy", 0),
    ("cp --no-preserve config one:/tmp/$WHO", 0),
    ("logs one", 0),
    ("logs pair first --tail=2 --timestamps --since=1h", 0),
    ("logs pair --container first --limit-bytes=3 --since-time=2020-01-01T00:00:00Z", 0),
    ("logs --selector app=one --prefix --max-log-requests=1", 0),
    ("logs pair --all-containers --insecure-skip-tls-verify-backend", 0),
    ("logs deploy/two --pod-running-timeout=1m", 0),
    ("logs deploy/two --all-pods", 0),
    ("logs --follow done", 0),
    ("logs --previous one", 1),
    ("logs --ignore-errors one", 0),
    ("port-forward --address=127.0.0.1 --pod-running-timeout=1m svc/headless :81", 1),
    (f"--kubeconfig=config --context=lost {ECHO}", 1),
    (f"--context=lost --cluster=lab --user=admin {ECHO}", 0),
    ("logs one --context=lost --cluster lab --user admin", 0),
    ("logs one --user=none", 1),
    (f"--context=lost --user=admin --server=$URL --certificate-authority=$LAB/ca.crt {ECHO}", 0),
    (f"--context=lost --user=admin -s $URL --insecure-skip-tls-verify {ECHO}", 0),
    (f"--tls-server-name=wrong {ECHO}", 1),
    (f"--user=nobody --client-certificate=$LAB/admin.crt --client-key=$LAB/admin.key {ECHO}", 0),
    (f"--user=nobody --token=$TOKEN {ECHO}", 0),
    (f"--user=nobody --username=a --password=b {ECHO}", 1),
    (f"--as=änn {ECHO}", 1),
    (f"--as=änn --as-group=system:masters --as-uid=7 --as-user-extra=a=b {ECHO}", 0),
    (f"--as-group=system:masters {ECHO}", 1),
    (f"--context=plugin --kuberc=deny {ECHO}", 1),
    (f"--context=plugin --kuberc=allow-cat {ECHO}", 0),
    (f"--context=plugin --kuberc=allow-other {ECHO}", 1),
    (f"--v=6 --request-timeout=1m --cache-dir=cache --disable-compression {ECHO}", 0),
]
# What tests elsewhere compare, since it needs a terminal
ON_A_TERMINAL = {"--detach-keys"}


def kubectls_flags(command):
    words = ["options"] if command == "options" else [command, "--help"]
    text = Kubectl(LAB / "admin.kubeconfig", "newest").output(*words)
    return re.findall(r"(?m)^    (?:(-\w), )?(--[\w-]+)=", text)


def refused_in_the_manual():
    table = (ROOT / "docs/client.md").read_text().partition("| Refused |")[2].partition("\n")[0]
    return set(re.findall(r"`(-[\w-]+)`", table))


@pytest.mark.parametrize("command", COMMANDS)
def test_each_flag_is_compared_or_else_is_refused_by_name_and_in_the_manual(command):
    ours = {name: p for p in main.get_command(None, command).params for name in p.opts}
    own, shared = kubectls_flags(command), kubectls_flags("options")
    assert len(own) >= 2 and len(shared) >= 25
    for short, flag in own + shared:
        param = ours.get(flag) or ours["--kube-user" if flag == "--user" else flag]
        assert not short or ours[short] is param
        if flag in refused_in_the_manual():
            with pytest.raises(click.UsageError, match=f"{flag} is not supported"):
                param.callback(click.Context(main), param, "x")
        elif flag not in ON_A_TERMINAL:
            spelt = rf"(^| )({flag}[= ]|-[iqt]*{short[1:] or '#'}[iqt]* )"
            lines = [
                line for line, _ in CASES if (short, flag) in shared or command in line.split()
            ]
            assert any(re.search(spelt, f"{line} ") for line in lines), flag


@pytest.fixture(scope="module")
def cluster():
    """The variables of a namespace with the pods, the Deployment and the Services of `CASES`."""
    namespace = unique("like")
    objects = f"/api/v1/namespaces/{namespace}"
    api("POST", "/api/v1/namespaces", {"metadata": {"name": namespace}})
    wait_until(lambda: api("GET", f"{objects}/serviceaccounts/default"))
    says = "echo $WHO; seq 3; exec sleep inf"
    web = "echo 80 > /tmp/index.html; httpd -p 80 -h /tmp; echo 8080 > /index.html; httpd -p 8080; "
    pods = [
        manifest("one", web + says, labels={"app": "one"}),
        manifest("done", "seq 3"),
        pair := manifest("pair", says),
        *(
            manifest(f"once-{who}", "cat", stdin=True, stdinOnce=True)
            for who in ("kubectl", "streamsrv")
        ),
    ]
    pair["metadata"]["annotations"] = {"kubectl.kubernetes.io/default-container": "second"}
    pair["spec"]["containers"] = [
        pair["spec"]["containers"][0] | {"name": name, "env": [{"name": "WHO", "value": name}]}
        for name in ("first", "second")
    ]
    template = manifest("", says, "Always", {"app": "two"}, env=[{"name": "WHO", "value": "two"}])
    for pod in *pods, template:
        pod["spec"]["nodeName"] = "real"
    for pod in pods:
        api("POST", f"{objects}/pods", pod)
    template = {"metadata": {"labels": {"app": "two"}}, "spec": template["spec"]}
    spec = {"replicas": 2, "selector": {"matchLabels": {"app": "two"}}, "template": template}
    deployments = f"/apis/apps/v1/namespaces/{namespace}/deployments"
    api("POST", deployments, {"metadata": {"name": "two"}, "spec": spec})
    ports = [
        {"name": "udp", "port": 80, "targetPort": 53, "protocol": "UDP"},
        {"name": "tcp", "port": 80, "targetPort": 8080},
    ]
    for name, more in ("plain", {}), ("headless", {"clusterIP": "None"}):
        spec = {"selector": {"app": "one"}, "ports": ports} | more
        api("POST", f"{objects}/services", {"metadata": {"name": name}, "spec": spec})
    role = {"kind": "ClusterRole", "name": "cluster-admin"}
    subject = {"kind": "ServiceAccount", "name": "default", "namespace": namespace}
    bindings = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}/rolebindings"
    api("POST", bindings, {"metadata": {"name": "all"}, "roleRef": role, "subjects": [subject]})

    def are_up():
        items = api("GET", f"{objects}/pods")["items"]
        up = [p["status"]["phase"] == "Succeeded" or condition(p, "Ready") == "True" for p in items]
        return up == [True] * (len(pods) + 2)

    wait_until(are_up, 120)
    token = api("POST", f"{objects}/serviceaccounts/default/token", {"spec": {}})["status"]["token"]
    yield {"NAMESPACE": namespace, "TOKEN": token}
    api("DELETE", f"/api/v1/namespaces/{namespace}")


def prepare(folder, cluster):
    """Write the files that `CASES` name, and return the variables for its lines."""
    config = yaml.safe_load((LAB / "admin.kubeconfig").read_text())
    lab, admin = config["clusters"][0]["cluster"], config["users"][0]["user"]
    version = "client.authentication.k8s.io/v1beta1"
    plugin = {"exec": {"apiVersion": version, "command": "cat", "args": ["credential"]}}
    sections = {
        "cluster": {"lab": lab, "lost": {"server": "https://127.0.0.1:1"}},
        "user": {"admin": admin, "nobody": {}, "plugin": plugin},
        "context": {
            name: {"cluster": where, "user": user, "namespace": cluster["NAMESPACE"]}
            for name, where, user in [
                ("admin", "lab", "admin"),
                ("lost", "lost", "plugin"),
                ("plugin", "lab", "plugin"),
            ]
        },
    }
    for kind, entries in sections.items():
        config[f"{kind}s"] = [{"name": name, kind: entry} for name, entry in entries.items()]
    kuberc = {"apiVersion": "kubectl.config.k8s.io/v1beta1", "kind": "Preference"}
    listing = kuberc | {"credentialPluginPolicy": "Allowlist"}
    credential = {"kind": "ExecCredential", "status": {"token": cluster["TOKEN"]}}
    files = {
        "config": config | {"current-context": "admin"},
        "credential": credential | {"apiVersion": version},
        "deny": kuberc | {"credentialPluginPolicy": "DenyAll"},
        "allow-cat": listing | {"credentialPluginAllowlist": [{"command": "cat"}]},
        "allow-other": listing | {"credentialPluginAllowlist": [{"command": "tac"}]},
    }
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return cluster | {"URL": lab["server"], "LAB": str(LAB), "WHO": folder.name}


def start(who, line, folder, cluster, **options):
    variables = prepare(folder / who, cluster)
    words = shlex.split(re.sub(r"\$([A-Z]+)", lambda found: variables[found[1]], line))
    program = STREAMSRV if who == "streamsrv" else Kubectl(LAB / "config", "newest").argv[:1]
    env = os.environ | {"KUBECONFIG": "config", "HOME": str(folder)}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([*program, *words], cwd=folder / who, env=env, **pipes | options)


# One test, so that the pods are made once however many workers there are
def test_the_same_lines_give_the_same_results(cluster, tmp_path, subtests):
    for number, (line, code) in enumerate(CASES):
        (folder := tmp_path / str(number)).mkdir()
        with subtests.test(line), ExitStack() as stack:
            results = []
            for who in "kubectl", "streamsrv":
                process = stack.enter_context(start(who, line, folder, cluster))
                stack.callback(process.kill)
                stdout, stderr = process.communicate(b"input\n", timeout=60)
                assert process.returncode == code, (who, stderr)
                assert stderr or not code
                # kubectl prints the logs of several containers in the order of a Go map.
                lines = sorted(stdout.splitlines()) if "--all-" in line else stdout
                files = {n: data for n, data in tree(folder / who).items() if "cache" not in n}
                results.append((lines, files))
            assert results[0] == results[1]

    with subtests.test("a Service's port leads where its TCP clients land"):
        for service, page in ("plain", b"8080\n"), ("headless", b"80\n"):
            (folder := tmp_path / service).mkdir()
            line = f"port-forward --stdio svc/{service} 80"
            with start("streamsrv", line, folder, cluster) as process:
                assert process.communicate(b"GET / HTTP/1.0\r\n\r\n", 60)[0].endswith(b"\n" + page)

    for line, notice, code in [
        ("logs deploy/two", rb"^Found 2 pods, using pod/two-", 0),
        ("exec deploy/two -- true", rb"^Found 2 pods, using pod/two-", 0),
        ("logs --previous --ignore-errors one", rb"previous terminated container", 0),
        (f"-v6 {ECHO}", rb"spdy https://.*/pods/one/exec\?.* ms: accepted", 0),
        ("exec -f pod.yaml -- true", rb"--filename is not supported", 2),
    ]:
        (folder := tmp_path / unique("own")).mkdir()
        with subtests.test(line), start("streamsrv", line, folder, cluster) as process:
            assert re.search(notice, process.communicate(timeout=60)[1])
            assert process.returncode == code
