"""Never a wrong name: a node's pools against simulated clusters, with no I/O."""

import heapq
import random
from collections import Counter
from itertools import count

import pytest

from streamsrv.server.identity import notes
from streamsrv.server.identity.matching import NotePool, match
from streamsrv.server.identity.notes import FRESH, LIFETIME, NoteStore, Question, request_key
from streamsrv.server.request import User

KEY, PROXY = "key", "proxy"


class Cluster:
    """Replicas that each get every request, and one node."""

    def __init__(self, replicas=1):
        self.stores = [NoteStore() for _ in range(replicas)]
        self.pools = {KEY: NotePool(0), PROXY: NotePool(0)}

    def admit(self, now, name, key=KEY, container="main"):
        for store in self.stores:
            store.add(now, "default", key, User(name), container)

    def restart(self, now, replica=0):
        self.stores[replica] = NoteStore()
        self.stores[replica].doubt(now)

    def arrive(self, now, replica=0):
        question = Question("default", {key: pool.cursor for key, pool in self.pools.items()})
        answer = self.stores[replica].answer(now, question)
        for key, pool in self.pools.items():
            if answer.is_complete:
                assert pool.add(now, question.cursors[key], answer.replica, answer.notes[key])
            else:
                pool.miss(now)
        users = match(now, *self.pools.values(), "main") if answer.is_complete else []
        return sorted(user.name for user in users)


def simulate(seed, *, has_faults):
    """Whatever else goes wrong, a request takes under `FRESH`. Otherwise it may take 30 s."""
    rng, cluster, order = random.Random(seed), Cluster(2), count()
    pace, outcomes, events, now, replica = rng.choice([0.05, 1, 20]), Counter(), [], 1, 0
    for _ in range(150):
        now += rng.expovariate(1 / pace)
        kinds = ["request"] * 20 + ["denied"] * 2 + ["proxied", "restart", "switch"] * has_faults
        heapq.heappush(events, (now, next(order), rng.choice(kinds), rng.choice("aaabc")))
    while events:
        now, _, kind, name = heapq.heappop(events)
        if kind in ("request", "denied", "proxied"):
            cluster.admit(now, name, PROXY if kind == "proxied" else KEY)
            delay = rng.choice([0.01, 0.01, 0.5, FRESH - 0.1 if has_faults else 30]) * rng.random()
            if kind != "denied":
                heapq.heappush(events, (now + delay, next(order), "arrival", name))
        elif kind == "restart":
            cluster.restart(now, rng.randrange(2))
        elif kind == "switch":
            replica = 1 - replica
        else:
            names = cluster.arrive(now, replica)
            assert not names or name in names, (seed, now)
            outcomes[min(len(names), 2)] += 1
    return outcomes


@pytest.mark.parametrize("has_faults", [False, True])
def test_the_user_is_always_among_the_names(has_faults):
    outcomes = sum((simulate(seed, has_faults=has_faults) for seed in range(150)), Counter())
    assert min(outcomes[0], outcomes[1], outcomes[2]) > 100


def test_people_who_take_turns_are_each_named():
    cluster = Cluster()
    for now, name in enumerate("abbac", 1):
        cluster.admit(now, name)
        assert cluster.arrive(now) == [name]
    assert cluster.arrive(6) == []


def test_a_race_is_ambiguous_only_until_both_have_arrived():
    cluster = Cluster()
    cluster.admit(1, "a")
    cluster.admit(1, "b")
    assert [cluster.arrive(1), cluster.arrive(1)] == [["a", "b"]] * 2
    cluster.admit(2, "c")
    assert cluster.arrive(2) == ["c"]


def test_a_denied_request_is_a_candidate_for_longer_than_it_can_be_a_name():
    cluster = Cluster()
    cluster.admit(1, "a")
    cluster.admit(2 + FRESH, "b")
    assert cluster.arrive(2 + FRESH) == ["a", "b"]
    cluster.admit(3 + FRESH + LIFETIME, "c")
    assert cluster.arrive(3 + FRESH + LIFETIME) == ["c"]
    cluster.admit(100, "a")
    assert cluster.arrive(101 + FRESH) == []
    cluster.admit(200, "a", container="other")
    assert cluster.arrive(200) == []


def test_another_replica_does_not_bring_back_spent_notes():
    cluster = Cluster(2)
    cluster.admit(1, "a")
    assert [cluster.arrive(2, 0), cluster.arrive(3, 1)] == [["a"], []]
    cluster.admit(4, "a")
    assert cluster.arrive(5, 1) == ["a"]


def test_a_flood_is_bounded_and_costs_only_its_own_namespace():
    store, user = NoteStore(), User("flooder", extra={"padding": ["x" * 4000]})
    for number in range(10_000):
        store.add(1, "flooded", str(number), user, "")
    store.add(1, "quiet", KEY, User("a"), "")
    assert notes.MAX_BYTES * 0.4 < store.size < notes.MAX_BYTES * 0.6
    cursors = {KEY: notes.Cursor()}
    assert not store.answer(1, Question("flooded", cursors)).is_complete
    assert [n.user.name for n in store.answer(1, Question("quiet", cursors)).notes[KEY]] == ["a"]
    for number in range(10_000):
        store.add(1, f"namespace-{number}", KEY, user, "")
    assert store.size <= notes.MAX_BYTES
    assert store.answer(2 + LIFETIME, Question("flooded", cursors)).is_complete
    assert store.size == 0


def test_a_key_has_bytes_that_are_not_utf8_as_go_has_them():
    def key(*command):
        return request_key("exec", "default", "pod", command)

    assert key(b"\xff\xe2\x82".decode(errors="surrogateescape")) == key("\ufffd" * 3)
    assert len({key("a b"), key("a", "b"), key("a", "b", ""), key()}) == 4
