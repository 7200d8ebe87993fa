"""The webhook's process, and a node's client of it."""

import subprocess

import pytest
import trio
import yaml

from streamsrv.server.identity.asking import open_identities
from streamsrv.server.identity.sighting import Sighting
from streamsrv.server.request import Request
from tests.support.tools import STREAMSRV
from tests.support.waiting import wait_until
from tests.support.webhook import WebhookProcess, review


@pytest.fixture
def webhook(tmp_path):
    with WebhookProcess(tmp_path / "webhook") as webhook:
        yield webhook


async def names(identities, *command):
    where = {"namespace": "default", "pod": "sleeper", "container": "main"}
    users = await identities.identify(Sighting.of(Request(verb="exec", command=command, **where)))
    return [user.name for user in users]


async def until_named(webhook, identities, word="x"):
    """On a busy machine the webhook may stand still, and then names nobody for a while."""
    with trio.fail_after(60):
        while True:
            assert webhook.post(review("alice", [word])).json()["response"]["allowed"]
            if found := await names(identities, word):
                return found
            await trio.sleep(0.25)


async def test_a_note_is_given_once_even_for_the_longest_command(webhook):
    async with open_identities(webhook.kubeconfig, may_come_later=False) as identities:
        assert await until_named(webhook, identities, "\x01" * 2**20) == ["alice"]
        assert await names(identities, "other") == []
    for name in "webhook.yaml", "identity.kubeconfig", "server.key", "admission.token":
        assert (webhook.folder / name).stat().st_mode & 0o777 == 0o600
    assert webhook.url.rpartition("/")[2] not in webhook.log + webhook.kubeconfig.read_text()


async def test_neither_a_stranger_nor_a_node_can_leave_a_note(webhook):
    base, as_node = webhook.endpoint.url, dict(webhook.endpoint.headers)
    forged = review("mallory", ["forged"])
    for path in "/", "/admit/", "/admit/" + "0" * 64, "/admit/" + as_node["Authorization"][7:]:
        assert webhook.post(forged, base + path, as_node).status_code == 401
    assert webhook.post(forged, f"{base}/notes", as_node).status_code == 400
    as_api_server = {"Authorization": f"Bearer {webhook.url.rpartition('/')[2]}"}
    question = {"namespace": "default", "cursors": {}}
    for headers in {}, as_api_server:
        assert webhook.post(question, f"{base}/notes", headers).status_code == 401
    async with open_identities(webhook.kubeconfig, may_come_later=False) as identities:
        assert await until_named(webhook, identities, "forged") == ["alice"]


@pytest.mark.parametrize("fault", ["restart", "stall", "bad review"])
async def test_after_it_may_have_lost_a_note_only_another_replica_names_anyone(webhook, fault):
    twin = WebhookProcess(webhook.folder.with_name("twin"))
    both, other = (yaml.safe_load(each.kubeconfig.read_text()) for each in (webhook, twin))
    both["clusters"].append(other["clusters"][0] | {"name": "twin"})
    both["users"].append(other["users"][0] | {"name": "twin"})
    both["contexts"].append({"name": "twin", "context": {"cluster": "twin", "user": "twin"}})
    (path := webhook.folder / "both").write_text(yaml.safe_dump(both))
    with twin:
        async with (
            open_identities(webhook.kubeconfig, may_come_later=False) as alone,
            open_identities(path, may_come_later=False) as with_twin,
        ):
            assert await until_named(webhook, alone) == ["alice"]
            if fault == "restart":
                webhook.kill()
                assert await names(alone, "y") == []
                webhook.start()
            elif fault == "stall":
                with webhook.frozen():
                    assert [await names(alone, "y") for _ in range(2)] == [[], []]
                wait_until(lambda: "stood still" in webhook.log)
            else:
                assert webhook.post({"request": {}}).status_code == 400
            webhook.post(review("bob", ["z"]))  # the lost request might be the same
            assert await names(alone, "z") == []
            assert await until_named(twin, with_twin) == ["alice"]
            assert await until_named(webhook, alone, "later") == ["alice"]


def test_flags_that_cannot_work_are_refused(tmp_path):
    def error(*words):
        argv = [*STREAMSRV, *words, f"--state-dir={tmp_path}"]
        done = subprocess.run(argv, capture_output=True, text=True, timeout=60)
        assert (done.returncode, "Traceback" in done.stderr) == (1, False)
        return done.stderr

    assert "--advertise" in error("webhook", "--listen=:0")
    assert "needs --identity-kubeconfig" in error("serve", "--require-identity")
    assert f"{tmp_path}/gone" in error("serve", f"--identity-kubeconfig={tmp_path}/gone")
