import base64
from contextlib import closing, suppress

import pytest
import trio
import websocket

from streamsrv.common.cache import SIZE
from streamsrv.common.errors import Refused, Unavailable
from streamsrv.server.cluster.reviews import ClusterReviewer
from streamsrv.server.request import Action, User
from streamsrv.wire.apiclient import ApiClient
from tests.support.kubectl import Kubectl
from tests.support.node import lab_certificate, unique, write_kubeconfig
from tests.support.server import PODS
from tests.support.tools import LAB
from .support import deployed, rule, status, tls

V4 = "v4.channel.k8s.io"
EXEC = {
    "nodes/proxy": "/exec/default/sleeper/main?command=echo&command=hi&output=1",
    "pods/exec": "/api/v1/namespaces/default/pods/sleeper/exec?command=echo&command=hi&stdout=1",
}


@pytest.fixture
def delegating(serve, account, tmp_path):
    """Start a server that asks the lab's cluster, by default with the deployed role alone."""

    def start(rules=None):
        rules = deployed("rbac.yaml", "ClusterRole")[0]["rules"] if rules is None else rules
        (tmp_path / "token").write_text(account(*rules).token)
        kubeconfig = write_kubeconfig(tmp_path / "cluster", tokenFile="token")
        ca = f"--client-ca={LAB / 'ca.crt'}"
        return serve(f"--cluster-kubeconfig={kubeconfig}", ca, f"--pods={PODS}", "--node-name=n1")

    return start


def exec_over_websocket(server, path, token):
    """As a browser must: with GET, and the token among the subprotocols."""
    encoded = base64.urlsafe_b64encode(token.encode()).decode().rstrip("=")
    offers = [f"base64url.bearer.authorization.k8s.io.{encoded}", V4]
    url = f"wss://127.0.0.1:{server.port}{path}"
    options = {"sslopt": {"context": tls(server)}, "suppress_origin": True, "timeout": 30}
    try:
        with closing(websocket.create_connection(url, subprotocols=offers, **options)) as link:
            assert link.subprotocol == V4
            return b"".join(message[1:] for message in iter(link.recv, "") if message[0] == 1)
    except websocket.WebSocketBadStatusException as refusal:
        return refusal.status_code


@pytest.mark.lab
def test_kubectl_gets_in_with_a_token_and_the_usual_roles(delegating, account, tmp_path):
    server, user = delegating(), account(rule("create", "pods/exec"), rule("get", "pods"))
    (empty := tmp_path / "empty").touch()
    kubectl = Kubectl(empty)
    kubectl.argv += [f"--server={server.endpoint.url}", f"--token={user.token}"]
    kubectl.argv += [f"--certificate-authority={server.state / 'ca.crt'}"]
    assert kubectl.sh("echo hi") == "hi\n"
    refusal = kubectl.run("logs", "sleeper").stderr.decode()
    assert f'User "{user.user}" cannot get resource "pods/log"' in refusal
    assert status(server, "/api", {"Authorization": "Bearer made-up"}) == 401
    assert status(server, "/api") == 401
    assert user.token not in server.log


@pytest.mark.lab
def test_exec_over_get_needs_create(delegating, account):
    server = delegating()
    for resource, path in EXEC.items():
        assert exec_over_websocket(server, path, account(rule("get", resource)).token) == 403
        assert exec_over_websocket(server, path, account(rule("create", resource)).token) == b"hi\n"
        assert exec_over_websocket(server, path, "made-up") == 401


@pytest.mark.lab
def test_the_kubelets_routes_ask_about_this_node(delegating, account, grant):
    server, lister = delegating(), account(rule("get", "nodes/pods"))
    assert status(server, "/pods", lister.bearer) == 200
    assert status(server, "/metrics", lister.bearer) == 403
    for node, expected in (("n1", 200), ("n2", 403)):
        only_there = rule("get", "nodes/proxy") | {"resourceNames": [node]}
        grant(user := unique("user"), rule("get", "configmaps"), only_there)
        pem = lab_certificate(user)
        assert status(server, "/pods", pem=pem) == expected
        assert status(server, "/api", pem=pem) == 200  # as any authenticated user may


@pytest.mark.lab
def test_a_review_that_fails_never_allows(delegating, account):
    server, user = delegating(rules=[]), account(rule("get", "nodes/pods"))
    assert status(server, "/pods", user.bearer) == 401
    assert status(server, "/pods", pem=lab_certificate("admin", ["system:masters"])) == 500
    server.wait_for_log('cannot create resource "subjectaccessreviews"')


class Answering:
    """An API client that gives every review the same status, and records what was asked.

    Before that it gives, or raises, each of `failures` once.
    """

    def __init__(self, status, *failures):
        self.status, self.failures, self.asked = status, list(failures), []

    async def create(self, path, review):
        self.asked.append(review["spec"])
        if self.failures:
            if isinstance(failure := self.failures.pop(0), Exception):
                raise failure
            return {"status": failure}
        if self.status == "silence":
            await trio.sleep_forever()
        return {"status": self.status}


def reviewer_of(api):
    return ClusterReviewer(lambda: api)


BOB, READ = User("bob", ("devs",), "7", {"scope": ["a"]}), Action("get", "pods")


@pytest.mark.parametrize(
    ("status", "ask", "seconds"),
    [
        ({"allowed": True}, lambda reviewer: reviewer.authorize(BOB, READ), 300),
        ({}, lambda reviewer: reviewer.authorize(BOB, READ), 30),
        ({"user": {}}, lambda reviewer: reviewer.authenticate("token"), 120),
    ],
)
async def test_an_answer_is_kept_for_its_time(autojump_clock, status, ask, seconds):
    reviewer = reviewer_of(api := Answering(status))
    for pause, reviews in ((0, 1), (seconds - 1, 1), (2, 2)):
        await trio.sleep(pause)
        assert bool(await ask(reviewer)) == ("allowed" in status)
        assert len(api.asked) == reviews


async def test_all_that_is_known_of_a_user_is_passed_on():
    await reviewer_of(api := Answering({})).authorize(BOB, READ)
    who = {"user": "bob", "groups": ["devs", "system:authenticated"], "uid": "7"}
    assert api.asked[0].items() >= (who | {"extra": {"scope": ["a"]}}).items()


async def test_the_cache_forgets_the_oldest_when_full(autojump_clock):
    reviewer = reviewer_of(api := Answering({}))
    for number in [*range(SIZE + 1), SIZE, 1, 0]:
        await reviewer.authenticate(str(number))
    assert api.asked[SIZE + 1 :] == [{"token": "0"}]


async def test_silence_is_a_failure_that_is_not_kept(autojump_clock):
    reviewer = reviewer_of(api := Answering("silence"))
    with pytest.raises(Unavailable):
        await reviewer.authorize(BOB, READ)
    api.status = {"allowed": True}
    assert await reviewer.authorize(BOB, READ)


YES = {"authenticated": True, "user": {"username": "bob"}, "allowed": True}
ASKS = {
    "token": lambda reviewer: reviewer.authenticate("token"),
    "access": lambda reviewer: reviewer.authorize(BOB, READ),
}


@pytest.mark.parametrize(
    ("kind", "failure"),
    [
        ("token", {"error": "[invalid bearer token, the webhook is down]"}),
        ("access", {"allowed": False, "evaluationError": "the webhook is down"}),
        *((kind, Refused(code, "")) for kind in ASKS for code in (401, 429, 503)),
        *((kind, Unavailable("connection reset")) for kind in ASKS),
    ],
)
async def test_a_failure_is_retried_and_never_kept(autojump_clock, kind, failure):
    assert await ASKS[kind](reviewer_of(Answering(YES, failure)))
    reviewer = reviewer_of(api := Answering(YES, *[failure] * 3))
    with suppress(Refused, Unavailable):
        assert not await ASKS[kind](reviewer)
    assert await ASKS[kind](reviewer)
    assert len(api.asked) == 4


@pytest.mark.parametrize("answer", [{"error": "invalid bearer token"}, Refused(403, "")])
async def test_what_a_retry_cannot_change_is_asked_once(autojump_clock, answer):
    reviewer = reviewer_of(api := Answering(YES, answer))
    with suppress(Refused):
        assert not await reviewer.authenticate("token")
    assert len(api.asked) == 1


async def test_an_error_beside_a_yes_is_no_failure(autojump_clock):
    reviewer = reviewer_of(api := Answering(YES | {"evaluationError": "a role is missing"}))
    assert [await reviewer.authorize(BOB, READ) for _ in range(2)] == [True, True]
    assert len(api.asked) == 1


@pytest.mark.lab
async def test_a_made_up_token_costs_the_cluster_one_review(monkeypatch):
    async def create(path, review):
        asked.append(path)
        return await real(path, review)

    api, asked = ApiClient.for_node(LAB / "admin.kubeconfig"), []
    real = api.create
    monkeypatch.setattr(api, "create", create)
    assert await reviewer_of(api).authenticate("made-up") is None
    assert len(asked) == 1
