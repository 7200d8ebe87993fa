"""The status codes and bodies of both dialects."""

import json

import pytest

from . import spdy
from .targets import DIRECT, MAIN, ONCE, on
from .wire import V4, WebSocket, exit_code

POD = "/api/v1/namespaces/default/pods/sleeper"
NOBODY = "/api/v1/namespaces/default/pods/nobody"
LOGS = "/containerLogs/default/sleeper/main"
RUN = "?command=true&output=1"
NO_STREAMS = "you must specify at least 1 of stdin, stdout, stderr"

KUBELET_REFUSALS = {
    "/exec/default/sleeper/main?command=true": (400, NO_STREAMS),
    "/exec/default/sleeper/main?command=true&output=true": (400, NO_STREAMS),
    "/exec/default/sleeper/main?command=true&tty=1&error=1": (400, NO_STREAMS),
    f"/exec/default/sleeper/main{RUN}": (400, "Upgrade request required"),
    f"/exec/default/nobody/main{RUN}": (404, "pod does not exist"),
    f"/exec/other/sleeper/main{RUN}": (404, "pod does not exist"),
    f"/exec/default/sleeper/wrong-uid/main{RUN}": (404, "pod does not exist"),
    f"/exec/default/sleeper/x{RUN}": (500, 'container not found ("x")'),
    "/attach/default/sleeper/x?output=1": (500, "container x not found in pod sleeper_default"),
    "/portForward/default/nobody": (404, "pod does not exist"),
    "/portForward/default/sleeper/wrong-uid": (404, "pod not found"),
    "/portForward/default/sleeper": (400, "Upgrade request required"),
    f"{LOGS}?tailLines=x": (400, '{"message": "Unable to decode query."}'),
    f"{LOGS}?limitBytes=0": (422, '{"message": "Invalid request."}'),
    f"{LOGS}?previous=true": (
        400,
        'previous terminated container "main" in pod "sleeper" not found',
    ),
    "/containerLogs/default/nobody/main": (404, 'pod "nobody" does not exist'),
    "/containerLogs/default/sleeper/x": (404, 'container "x" not found in pod "sleeper"'),
    "/nothing": (404, "404 page not found"),
}
API_REFUSALS = {
    f"{POD}/exec?command=true&stdout=true": (400, "BadRequest", "Upgrade request required"),
    f"{POD}/exec?command=true&stdout=False&stderr=0": (400, "BadRequest", NO_STREAMS),
    f"{POD}/exec?stdout=true": (400, "BadRequest", "at least one command"),
    f"{POD}/exec?stdout=true&command=a%00b": (400, "BadRequest", "NUL"),
    f"{POD}/attach?container=x": (400, "BadRequest", "container x is not valid for pod sleeper"),
    f"{POD}/log?container=x": (400, "BadRequest", "container x is not valid for pod sleeper"),
    f"{POD}/log?tailLines=-1": (
        422,
        "Invalid",
        'PodLogOptions "sleeper" is invalid: tailLines: Invalid value: -1: '
        "must be greater than or equal to 0",
    ),
    f"{POD}/log?sinceSeconds=0": (422, "Invalid", "sinceSeconds"),
    f"{POD}/log?sinceSeconds=1&sinceTime=2026-01-01T00:00:00Z": (422, "Invalid", "at most one"),
    f"{POD}/log?sinceTime=yesterday": (400, "BadRequest", "sinceTime"),
    f"{POD}/log?stream=Both": (422, "Invalid", "stream"),
    "/api/v1/pods?fieldSelector=x=y": (400, "BadRequest", "field label not supported: x"),
    "/api/v1/pods?labelSelector=a+b": (400, "BadRequest", "unable to parse requirement"),
    "/api/v1/services": (404, "NotFound", "could not find the requested resource"),
    **{
        NOBODY + route: (404, "NotFound", 'pods "nobody" not found')
        for route in ("", "/log", "/exec?command=true&stdout=1", "/attach", "/portforward")
    },
}


@on(MAIN, ONCE)
def test_the_kubelet_refuses_in_plain_text(target):
    for path, expected in KUBELET_REFUSALS.items():
        answer = target.server.request(path)
        assert (answer.status, answer.body.decode()) == expected, path


@on(MAIN, ONCE)
def test_the_api_server_refuses_with_a_status(target):
    for path, (code, reason, message) in API_REFUSALS.items():
        answer = target.server.request(path)
        status = json.loads(answer.body)
        assert (answer.status, status["code"], status["reason"]) == (code, code, reason), path
        assert (status["kind"], status["status"]) == ("Status", "Failure")
        assert message in status["message"]
    details = json.loads(target.server.request(NOBODY).body)["details"]
    assert details == {"name": "nobody", "kind": "pods"}


def test_an_upgrade_is_refused_like_a_plain_request(target):
    for answer in (
        spdy.upgrade(target, f"/exec/default/nobody/main{RUN}", V4),
        WebSocket(target, f"/exec/default/nobody/main{RUN}", V4).link,
    ):
        assert (answer.status, answer.body) == (404, b"pod does not exist")


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("", 'query parameter "port" is required'),
        ("port=", 'query parameter "port" cannot be empty'),
        ("port=80,0", 'port "0" must be > 0'),
        ("port=65536", 'unable to parse "65536" as a port: value out of range'),
    ],
)
def test_channel_port_forward_checks_its_ports(target, query, message):
    answer = WebSocket(target, f"/portForward/default/sleeper?{query}", V4).link
    assert (answer.status, answer.body.decode()) == (400, message)


@pytest.mark.parametrize(
    ("method", "path"), [("DELETE", POD), ("GET", "/run/default/sleeper/main")]
)
def test_a_wrong_method(target, method, path):
    assert target.server.request(path, method).status == 405


@on(DIRECT, ONCE)
def test_pods_and_a_uid_in_the_path(target):
    assert target.server.request("/healthz").body == b"ok"
    for path in ("/pods", "/runningpods/"):
        listing = json.loads(target.server.request(path).body)
        assert listing["kind"] == "PodList"
        listed = [pod["metadata"] for pod in listing["items"]]
        uids = {each["name"]: each["uid"] for each in listed if each["namespace"] == "default"}
        socket = WebSocket(target, f"/exec/default/sleeper/{uids['sleeper']}/main{RUN}", V4)
        assert exit_code(socket.read_to_end()[3]) == 0


@on(DIRECT, ONCE)
def test_run(target):
    def run(command):
        answer = target.server.request(f"/run/default/sleeper/main?cmd={command}", "POST")
        return answer.status, answer.body

    assert run("printf+[%25s]+'a++b'") == (200, b"['a][][b']")
    status, body = run("ls+/no-such-file")
    assert (status, b"No such file" in body) == (500, True)
    status, body = run("no-such-program")
    assert (status, b"no-such-program" in body) == (500, True)


def test_any_boolean_but_false_is_true_and_arguments_are_bytes(target):
    socket = WebSocket(target, f"{POD}/exec?command=printf&command=%FF+%20a&stdout=no", V4)
    assert socket.read_to_end()[1] == b"\xff  a"
