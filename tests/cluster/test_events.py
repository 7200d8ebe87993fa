from dataclasses import replace

import pytest
import trio

from streamsrv.common.errors import Unavailable
from streamsrv.server.cluster import events as module
from streamsrv.server.cluster.events import EventRecorder, PodEvent
from streamsrv.wire.apiclient import ApiClient
from streamsrv.wire.kubeconfig.loading import load_kubeconfig
from tests.support.node import api, unique
from tests.support.tools import LAB
from .support import closed_port, events, until


class Recorder:
    """Sends events about a made-up pod to the real API server."""

    def __init__(self, node, nursery):
        self.endpoint = load_kubeconfig(LAB / "admin.kubeconfig").endpoint()
        self.client = ApiClient(lambda: replace(self.endpoint, expires=0), retries=0)
        self.pod = unique("pod")
        self._node = node
        self._events = EventRecorder(self.client, node.name)
        nursery.start_soon(self._events.keep_sending)

    def record(self, message, **changes):
        event = PodEvent(self._node.namespace, self.pod, self.pod, "Normal", "Testing", message)
        self._events.record(replace(event, **changes))

    async def stored(self):
        """Each message with its count, once all that was recorded so far has been dealt with."""
        marker = unique("marker")
        self.record("", pod=marker, uid=marker)
        await until(lambda: events(self._node, marker))
        return {event["message"]: event["count"] for event in events(self._node, self.pod)}


@pytest.fixture
async def recorder(node, nursery):
    return Recorder(node, nursery)


@pytest.mark.lab
async def test_repeats_are_counted_even_after_the_event_has_expired(recorder, node):
    for message in ("same", "other", "same", "same"):
        recorder.record(message)
    assert await recorder.stored() == {"same": 3, "other": 1}
    for event in events(node, recorder.pod):
        api("DELETE", f"/api/v1/namespaces/{node.namespace}/events/{event['metadata']['name']}")
    recorder.record("same")
    assert await recorder.stored() == {"same": 4}


@pytest.mark.lab
async def test_similar_events_are_combined_from_the_tenth(recorder):
    for number in range(1, 13):
        recorder.record(str(number))
    alone = {str(number): 1 for number in range(1, 10)}
    assert await recorder.stored() == alone | {"(combined from similar events): 12": 3}


@pytest.mark.lab
async def test_a_burst_is_cut_at_25_for_each_type(recorder):
    for _ in range(40):
        recorder.record("noise")
    recorder.record("trouble", type="Warning")
    assert await recorder.stored() == {"noise": 25, "trouble": 1}


@pytest.mark.lab
async def test_an_event_outlasts_an_outage(recorder, monkeypatch):
    monkeypatch.setattr(module, "RETRY_INTERVAL", 2)
    working, calls, create = recorder.endpoint, [], recorder.client.create

    async def come_back_for_the_second_try(*call):
        calls.append(call)
        recorder.endpoint = working if len(calls) > 1 else replace(working, url=url)
        return await create(*call)

    monkeypatch.setattr(recorder.client, "create", come_back_for_the_second_try)
    with closed_port() as url:
        recorder.record("patient")
        assert await recorder.stored() == {"patient": 1}
    assert calls[0] == calls[1]


@pytest.mark.lab
async def test_an_event_that_is_refused_is_dropped(recorder, caplog):
    recorder.record("lost", namespace=unique("missing"))
    recorder.record("kept")
    assert await recorder.stored() == {"kept": 1}
    assert "dropped the event Testing" in caplog.text


async def test_tries_and_the_queue_are_bounded(nursery, autojump_clock):
    tries = []

    class Unreachable:
        async def create(self, path, body):
            tries.append(body["involvedObject"]["name"])
            raise Unavailable("away")

    sender = EventRecorder(Unreachable(), "node")
    for number in range(1500):
        sender.record(PodEvent("default", str(number), str(number), "Normal", "Testing", ""))
    nursery.start_soon(sender.keep_sending)
    await trio.sleep(1500 * 12 * 10)
    assert tries == [str(number) for number in range(1000) for _ in range(12)]
