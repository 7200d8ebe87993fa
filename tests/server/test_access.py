"""Every route and every transport passes the same check."""

import json
import ssl
from datetime import timedelta
from functools import partial

import pytest

from streamsrv.certs.authority import Authority
from streamsrv.server.service.trust import OWNER
from .observing import json_lines
from .wire import WAYS, ask, credentials, exec_path

POD = "/api/v1/namespaces/default/pods/sleeper"
ROUTES = [
    exec_path("true"),
    "/attach/default/sleeper/main?output=1",
    "/run/default/sleeper/main?cmd=true",
    "/portForward/default/sleeper?port=1",
    "/containerLogs/default/sleeper/main",
    *("/pods", "/runningpods", "/healthz", "/metrics", "/", "/no/such/page"),
    *("/api", "/apis", "/api/v1", "/version", "/openapi/v2", "/api/v1/namespaces/default"),
    *("/api/v1/pods", "/api/v1/pods?watch=true", POD, f"{POD}/log", f"{POD}-missing"),
    f"{POD}/exec?command=true&stdout=true",
    f"{POD}/attach?stdout=true",
    f"{POD}/portforward?ports=1",
]


def issue_user(server, folder, name, groups=(), authority=None, **options):
    pair = Authority(authority or server.state).issue_client(name, groups, **options)
    for suffix, pem in zip(("crt", "key"), pair, strict=True):
        (folder / f"user.{suffix}").write_bytes(pem)
    return credentials(server, "user", folder)


@pytest.fixture
def user(server, tmp_path):
    return partial(issue_user, server, tmp_path)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("status", [401, 403])
def test_no_route_is_open(clocked, tmp_path, way, status):
    server = clocked(audit_log=tmp_path / "audit", allow_user=["alice"])
    tls = credentials(server, None)
    if status == 403:
        tls = issue_user(server, tmp_path, "mallory", ["system:masters"])
    claims = {"authorization": "Bearer x", "x-remote-user": "alice", "impersonate-user": "alice"}
    for path in ROUTES:
        method = "POST" if path.startswith("/run/") and way in ("http/1.1", "h2") else "GET"
        assert ask(server, way, path, method, claims, tls)[0] == status, path
    outcomes = [line["outcome"] for line in json_lines(tmp_path / "audit")]
    assert outcomes == ["refused"] * len(ROUTES)


def test_each_dialect_refuses_in_its_own_way(server, user):
    stranger, mallory = credentials(server, None), user("mallory")
    assert ask(server, "h2", "/pods", tls=stranger)[1] == b"Unauthorized"
    assert json.loads(ask(server, "h2", POD, tls=stranger)[1])["reason"] == "Unauthorized"
    assert ask(server, "h2", "/pods", tls=mallory)[1].startswith(b"Forbidden (user=mallory")
    status = json.loads(ask(server, "h2", POD, tls=mallory)[1])
    assert 'User "mallory" cannot get resource "pods"' in status["message"]


@pytest.mark.parametrize(
    ("name", "groups", "status"),
    [("alice", [], 101), ("bob", ["dev", "ops"], 101), ("ops", ["alice"], 403), ("Alice", [], 403)],
)
def test_allowed_users_and_groups_get_in(server, user, name, groups, status):
    tls = user(name, groups)
    for way in ("spdy", "websocket", "tunnel"):
        assert ask(server, way, exec_path("true"), tls=tls)[0] == status


@pytest.mark.parametrize("kind", ["foreign", "expired", "for servers"])
def test_a_bad_certificate_fails_the_handshake_and_is_audited(server, user, audit, tmp_path, kind):
    tls = {
        "foreign": lambda: user(OWNER, authority=tmp_path),
        "expired": lambda: user("alice", lifetime=timedelta(seconds=-60)),
        "for servers": lambda: credentials(server, "server"),
    }[kind]()
    with pytest.raises((ssl.SSLError, ConnectionError)):
        ask(server, "http/1.1", "/healthz", tls=tls)
    (line,) = audit(1)
    assert (line["outcome"], line["reason"]) == ("refused", "tls")
    assert line["message"].startswith("bad client certificate: ")


@pytest.mark.parametrize("way", ["websocket", "tunnel"])
@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 101),
        ({"origin": "https://node"}, 101),
        ({"origin": "https://console.example"}, 101),
        ({"origin": "https://other.example", "x-forwarded-for": "192.0.2.1"}, 101),
        ({"origin": "https://other.example"}, 403),
        ({"origin": "https://node:8443"}, 403),
        ({"origin": "http://node"}, 403),
        ({"origin": "https://console.example.other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "https://["}, 403),
    ],
)
def test_a_websocket_from_another_site_is_refused(server, way, headers, status):
    found, body = ask(server, way, exec_path("true"), headers=headers)
    assert found == status
    assert (b"--allow-origin" in body) == (status == 403)


@pytest.mark.parametrize("way", ["http/1.1", "h2"])
def test_a_form_on_another_site_cannot_run_a_command(server, way):
    headers = {"origin": "https://other.example"}
    assert ask(server, way, "/run/default/sleeper/main?cmd=true", "POST", headers)[0] == 403
