"""The pod watch, with the real API server behind it."""

from contextlib import asynccontextmanager

import pytest
import trio

from streamsrv.common.errors import Refused
from streamsrv.common.tasks import background
from streamsrv.server.cluster import watch
from streamsrv.wire.apiclient import ApiClient
from tests.support.lab import stopped
from tests.support.node import api
from tests.support.tools import LAB
from .support import manifest, start, until

pytestmark = pytest.mark.lab


class RecordingWorkers:
    """Stands in for `PodWorkers`, and records the calls that it gets."""

    def __init__(self):
        self.calls = []

    def replace(self, pods):
        self.calls.append(("replace", *(pod["metadata"]["name"] for pod in pods)))

    def update(self, pod):
        self.calls.append(("update", pod["metadata"]["name"]))

    def remove(self, pod):
        self.calls.append(("remove", pod["metadata"]["name"]))


class Spy(ApiClient):
    """Records each watch's first version and its events. The next ones start at `versions`."""

    def __init__(self, load, **options):
        super().__init__(load, **options)
        self.watches, self.versions = [], []

    async def watch(self, path, query, seconds, handle):
        def note(change, pod):
            changes.append((change, pod["metadata"]["resourceVersion"]))
            handle(change, pod)

        if self.versions:
            query = query | {"resourceVersion": self.versions.pop(0)}
        self.watches.append((query["resourceVersion"], changes := []))
        await super().watch(path, query, seconds, note)


@pytest.fixture
async def client():
    return Spy.for_node(LAB / "admin.kubeconfig")


@pytest.fixture
def pods(new_node):
    """A Node with no server. Without the object, the controller manager would delete its pods."""
    api("POST", "/api/v1/nodes", {"metadata": {"name": new_node.name}})
    return new_node


@asynccontextmanager
async def following(client, node, version="0"):
    pod_watch = watch.PodWatch(client, node.name, workers := RecordingWorkers())
    pod_watch.version = version
    async with background() as nursery:
        nursery.start_soon(pod_watch.run)
        yield workers.calls


async def test_resumes_from_a_bookmark_without_listing_again(client, pods, monkeypatch):
    monkeypatch.setattr(watch, "WATCH_SECONDS", (4, 4))  # a bookmark comes 2 s before the end
    async with following(client, pods) as calls:
        await until(lambda: calls)

        def resumed_after_bookmark():
            pairs = zip(client.watches, client.watches[1:], strict=False)
            return any(changes[-1:] == [("BOOKMARK", next)] for (_, changes), (next, _) in pairs)

        # A pod that is not this node's advances the version without an event in this watch.
        # No scheduler has that name, so the pod is never bound to the lab's kubelet.
        elsewhere = manifest(name="elsewhere", schedulerName="none")
        api("POST", pods.pods, elsewhere)
        await until(resumed_after_bookmark)
        pod = manifest(name="ours")
        pod["metadata"]["annotations"] = {"note": "a line break to Unicode: \x85"}
        pods.create(pod)
        api("DELETE", f"{pods.pods}/ours", {"gracePeriodSeconds": 0})
        await until(lambda: ("remove", "ours") in calls)
    assert calls[:2] == [("replace",), ("update", "ours")]
    assert calls.count(("replace",)) == 1


async def refusal_of_version_1():
    """The status with which a watch of pods from resourceVersion 1 is refused, if it is."""
    client = ApiClient.for_node(LAB / "admin.kubeconfig")
    try:
        return await client.watch("/api/v1/pods", {"resourceVersion": "1"}, 1, lambda *_: None)
    except Refused as error:
        return error.status


@pytest.mark.disruptive
async def test_lists_again_after_410(client, pods, caplog):
    # An API server remembers version 1 until its first restart, which may be another test's.
    if await refusal_of_version_1() is None:
        with stopped("apiserver"):
            pass
    with trio.fail_after(60):  # until its watch cache is filled, it answers 429
        while await refusal_of_version_1() != 410:
            await trio.sleep(0.1)
    client.versions = ["1"]
    async with following(client, pods) as calls:
        await until(lambda: len(client.watches) >= 2)
        name = start(pods)
        await until(lambda: ("update", name) in calls)
    assert calls[:2] == [("replace",), ("replace",)]
    assert "too old resource version" in caplog.text


async def test_a_version_from_the_future_is_given_up(client, pods):
    name = start(pods)
    async with following(client, pods, version=str(2**60)) as calls:
        await until(lambda: calls)
    assert calls[0] == ("replace", name)
