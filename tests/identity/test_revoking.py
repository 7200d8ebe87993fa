"""When a session ends for a lost permission, on a mock clock."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import trio

from streamsrv.common.errors import Unavailable
from streamsrv.common.tasks import background
from streamsrv.server.api.people import People
from streamsrv.server.cluster.reviews import ClusterReviewer
from streamsrv.server.observe.serverledger import ServerLedger
from streamsrv.server.request import Request, User
from streamsrv.server.session.sessions import Sessions
from streamsrv.server.settings import Settings
from streamsrv.wire.transport.budget import Budget

ALICE = User("alice", ("devs",), "7", {"iam.example/role": ["admin"]})


class Authorizer:
    """An API client. Like a managed cluster's, it allows only by a user's extra attributes."""

    def __init__(self, *verbs):
        self.verbs, self.fault, self.asked = set(verbs), None, 0

    async def create(self, path, review):
        self.asked += 1
        if isinstance(self.fault, Exception):
            raise self.fault
        spec = review["spec"]
        is_alice = (spec["uid"], spec["extra"]) == (ALICE.uid, ALICE.extra)
        allowed = is_alice and spec["resourceAttributes"]["verb"] in self.verbs
        return {"status": self.fault or {"allowed": allowed}}


@asynccontextmanager
async def open_sessions(authorizer, users=(ALICE,), count=1):
    async def identify(sighting):
        return users

    def describe(**fields):
        exchange.request = Request(**{"verb": "exec", "namespace": "shop", "pod": "db"} | fields)

    people = People(
        Settings(identity_kubeconfig="-"), identify, ClusterReviewer(lambda: authorizer)
    )
    sessions, opened = Sessions(ServerLedger(count), Budget(2**20), 0), []

    async def hold(exchange, task_status):
        async with sessions.open(exchange.request) as session:
            with people.reviewing(session, exchange.grant):
                task_status.started(session)
                await session.wait()

    async with background() as nursery:
        nursery.start_soon(people.keep_reviewing)
        for _ in range(count):
            exchange = SimpleNamespace(relayed_by="apiserver", describe=describe)
            describe()
            await people.identify(exchange)
            opened.append(await nursery.start(hold, exchange))
        yield opened


@pytest.mark.parametrize("after", [0, 11, 36, 61, 1000])
@pytest.mark.parametrize("held, lost", [(["create"], "create"), (["get"], "get")])
async def test_it_ends_within_two_minutes_with_the_reason(autojump_clock, after, held, lost):
    async with open_sessions(authorizer := Authorizer(*held)) as [session]:
        await trio.sleep(after)
        assert not session.outcome
        authorizer.verbs.clear()
        with trio.fail_after(90):
            message = (await session.wait()).message
    verb = lost if after else "create"
    assert message.endswith(
        f"alice has lost the permission to {verb} pods/exec in the namespace shop"
    )


async def test_a_right_to_read_does_not_keep_a_session(autojump_clock):
    async with open_sessions(authorizer := Authorizer("create", "get")) as [session]:
        await trio.sleep(20)
        authorizer.verbs.remove("create")
        with trio.fail_after(90):
            await session.wait()


@pytest.mark.parametrize("fault", [Unavailable("no route"), {"evaluationError": "it is down"}])
async def test_a_cluster_that_cannot_answer_ends_nothing(autojump_clock, fault):
    async with open_sessions(authorizer := Authorizer()) as [session]:
        authorizer.fault = fault
        await trio.sleep(3600)
        assert (session.outcome, authorizer.asked > 50) == (None, True)


async def test_one_denial_ends_nothing(autojump_clock):
    async with open_sessions(authorizer := Authorizer()) as [session]:
        while not authorizer.asked:
            await trio.sleep(1)
        authorizer.verbs.add("create")
        await trio.sleep(600)
        assert not session.outcome


async def test_an_ambiguous_session_lasts_while_any_candidate_may(autojump_clock):
    async with open_sessions(authorizer := Authorizer("create"), [User("bob"), ALICE]) as [session]:
        await trio.sleep(600)
        assert not session.outcome
        authorizer.verbs.clear()
        assert "alice or bob has lost" in (await session.wait()).message


async def test_one_review_does_for_many_sessions(autojump_clock):
    async with open_sessions(authorizer := Authorizer("create"), count=200):
        await trio.sleep(400)
    assert 5 < authorizer.asked < 15
