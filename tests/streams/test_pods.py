"""Getting, listing and watching pods."""

import json
import re
import secrets

import pytest
import websockets.sync.client

from tests.support.lab import remove_sandboxes
from tests.support.waiting import wait_until
from . import host
from .targets import DIRECT, EVERY_KUBECTL, MAIN, ONCE, on

PODS = "/api/v1/namespaces/default/pods"
TABLE = "application/json;as=Table;v=v1;g=meta.k8s.io,application/json"


def events(target, query):
    answer = target.server.request(f"{PODS}?watch=true&timeoutSeconds=1&{query}")
    assert answer.status == 200
    return list(map(json.loads, answer.body.splitlines()))


@on(DIRECT, ["websocket", "old", "newest"])
@pytest.mark.sampled
def test_get_pods(target):
    get = target.kubectl.output
    heading = r"NAME +READY +STATUS +RESTARTS +AGE"
    row = r"sleeper +1/1 +Running +\d+ +\w+"
    assert re.fullmatch(f"{heading}\n{row}\n", get("get", "pod", "sleeper"))
    assert re.search(f"(?m)^default +{row}$", get("get", "po", "-A", "--sort-by=.metadata.name"))
    assert re.match(f"{heading} +IP +NODE +NOMINATED NODE", get("get", "pods", "-o", "wide"))
    assert get("get", "pods", "-n", "nowhere") == ""
    missing = target.kubectl.run("get", "pod", "nobody")
    assert missing.stderr == b'Error from server (NotFound): pods "nobody" not found\n'


@on({"process"}, ["websocket", "newest"])
def test_version_discovery_describe_and_wait(target):
    get = target.kubectl.output
    assert "Server Version: v1.34" in get("version")
    assert get("api-resources", "-o", "name") == "namespaces\npods\n"
    assert re.search(r"Status: +Running", get("describe", "pod", "sleeper"))
    assert "condition met" in get("wait", "--for=condition=Ready", "pod/sleeper")


@on(MAIN, ONCE)
def test_selectors(target):
    tag = secrets.token_hex(4)
    pod = target.start_pod("sleep inf", labels={"tag": tag, "example.com/rank": "5"})

    def chosen(query):
        answer = target.server.request(f"{PODS}?{query.replace(' ', '+')}")
        names = {item["metadata"]["name"] for item in json.loads(answer.body)["items"]}
        return names & {pod, "sleeper"}

    assert target.kubectl.output("get", "pods", "-o", "name", f"-ltag={tag}") == f"pod/{pod}\n"
    for labels in (f"tag=={tag}", "tag", f"tag in (a, {tag}),!app", "example.com/rank>4"):
        assert chosen(f"labelSelector={labels}") == {pod}, labels
    for labels in (f"tag!={tag}", "!tag", f"tag notin ({tag})"):
        assert chosen(f"labelSelector={labels}") == {"sleeper"}, labels
    assert chosen("labelSelector=example.com/rank<5") == set()
    assert chosen(f"fieldSelector=metadata.name={pod},status.phase==Running") == {pod}
    assert chosen(f"fieldSelector=metadata.name!={pod}") == {"sleeper"}
    assert chosen("fieldSelector=metadata.namespace=other") == set()


def test_a_table(target):
    table = json.loads(target.server.request(PODS, headers={"Accept": TABLE}).body)
    assert (table["kind"], table["apiVersion"]) == ("Table", "meta.k8s.io/v1")
    assert [column["priority"] for column in table["columnDefinitions"]] == [0] * 5 + [1] * 4
    assert [row["cells"][0] for row in table["rows"]] == ["shell", "sleeper"]
    assert {len(row["cells"]) for row in table["rows"]} == {9}
    assert table["rows"][0]["object"]["kind"] == "PartialObjectMetadata"


@on(MAIN, EVERY_KUBECTL[1:])
@pytest.mark.sampled
def test_kubectl_watches_a_pod_end(target):
    pod, kill = target.mortal_pod()
    # Given a name instead, kubectl would miss a change between its get and its watch.
    selector = f"--field-selector=metadata.name={pod}"
    watcher = target.kubectl.start("get", "pods", selector, "--watch", "--no-headers")
    assert host.read_line(watcher.stdout).split()[:3] == [pod.encode(), b"1/1", b"Running"]
    kill()
    assert b"0/1" in host.read(watcher.stdout, 4096, until=b" Error ")


@on(MAIN, ONCE)
def test_a_watch_resumes_from_a_version(target):
    pod, kill = target.mortal_pod()
    running = f"fieldSelector=metadata.name={pod},status.phase=Running"
    (added,) = events(target, running)
    assert (added["type"], added["object"]["metadata"]["name"]) == ("ADDED", pod)
    version = json.loads(target.server.request(PODS).body)["metadata"]["resourceVersion"]
    kill()
    wait_until(lambda: target.status(pod)["phase"] == "Failed")
    *changes, last = [e["type"] for e in events(target, f"{running}&resourceVersion={version}")]
    assert (set(changes) - {"MODIFIED"}, last) == (set(), "DELETED")


@on({"cri"}, ONCE)
def test_a_watch_sees_pods_come_and_go(target):
    tag = secrets.token_hex(4)
    flags = ["--watch", "--output-watch-events", "--no-headers", f"-ltag={tag}"]
    watcher = target.kubectl.start("get", "pods", *flags)
    pod = target.start_pod("sleep inf", labels={"tag": tag})
    assert host.read_line(watcher.stdout).split()[:2] == [b"ADDED", pod.encode()]
    target.delete_pod(pod)
    wait_until(lambda: target.status(pod).get("phase", "Failed") == "Failed", host.TIMEOUT)
    remove_sandboxes(pod)  # the kubelet leaves that to its garbage collection, once a minute
    assert host.read(watcher.stdout, 4096, until=b"DELETED").endswith(b"DELETED")


def test_a_version_that_is_too_old(target):
    (event,) = events(target, "resourceVersion=1")
    status = event["object"]
    assert (event["type"], status["code"], status["reason"]) == ("ERROR", 410, "Expired")


def test_the_status_subresource(target):
    pod, status = (target.server.request(f"{PODS}/sleeper{end}").body for end in ("", "/status"))
    assert json.loads(status) == json.loads(pod)


@pytest.mark.parametrize(
    "path",
    [
        "/api/v1/watch/namespaces/default/pods/sleeper?timeoutSeconds=1",
        "/api/v1/watch/pods?timeoutSeconds=1&fieldSelector=metadata.name=sleeper",
        f"{PODS}?watch=1&timeoutSeconds=1&resourceVersion=&fieldSelector=metadata.name=sleeper",
        f"{PODS}?watch=True&timeoutSeconds=1&fieldSelector=metadata.name=sleeper",
    ],
)
def test_each_spelling_of_a_watch(target, path):
    (event,) = map(json.loads, target.server.request(path).body.splitlines())
    assert (event["type"], event["object"]["metadata"]["name"]) == ("ADDED", "sleeper")


def test_a_watch_over_websocket(target):
    url = f"wss://127.0.0.1:{target.server.port}{PODS}?watch=true&timeoutSeconds=1"
    with websockets.sync.client.connect(url, ssl=target.tls(), proxy=None) as watch:
        names = [json.loads(message)["object"]["metadata"]["name"] for message in watch]
    assert names == ["shell", "sleeper"]


def test_a_streamed_list_ends_with_a_bookmark(target):
    query = "sendInitialEvents=true&allowWatchBookmarks=true&resourceVersionMatch=NotOlderThan"
    *added, bookmark = events(target, query)
    assert [event["type"] for event in (*added, bookmark)] == ["ADDED", "ADDED", "BOOKMARK"]
    assert bookmark["object"]["metadata"]["annotations"] == {"k8s.io/initial-events-end": "true"}


@on(MAIN, ["websocket", "newest"])
@pytest.mark.parametrize("flags", [[], ["--profile=general"], ["--copy-to=copy"]])
def test_kubectl_debug_is_refused_in_words(target, flags):
    done = target.kubectl.run("debug", "sleeper", "--image=busybox", *flags)
    assert (done.returncode, b"streamsrv cannot" in done.stderr) == (1, True), done.stderr


@on({"process"}, ["websocket", "old"])
def test_namespaces_and_what_the_user_may_do(target):
    assert target.kubectl.output("get", "ns", "-oname") == "namespace/default\n"
    for question, answer in ("list pods", b"yes\n"), ("delete pods", b"no"):
        assert target.kubectl.run("auth", "can-i", *question.split()).stdout.startswith(answer)


def test_impersonation_is_not_silently_ignored(target):
    done = target.kubectl.run("exec", "--as=nobody", "sleeper", "--", "true")
    assert (done.returncode, b"cannot act as another user" in done.stderr) == (1, True)
