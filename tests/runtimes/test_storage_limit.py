"""A pod's limit on ephemeral storage, and that it reaches those who start its commands."""

import pytest
import trio

from streamsrv.common.errors import ConfigError
from streamsrv.server.cluster.podobjects import ClusterCriRuntime
from streamsrv.server.relay.targets import CallTargets
from streamsrv.server.request import Request, StreamingCall
from streamsrv.server.runtime.local.manifests import parse_manifest
from streamsrv.server.runtime.local.runtime import ProcessRuntime
from streamsrv.server.runtime.storage import ephemeral_storage_limit
from tests.streams.targets import manifest
from tests.support.tools import RUNTIME_ENDPOINT


def limited(quantity, **fields):
    return {"resources": {"limits": {"ephemeral-storage": quantity}}, **fields}


def sidecar(quantity):
    return limited(quantity, restartPolicy="Always")


@pytest.mark.parametrize(
    ("quantity", "size"),
    [
        *[("10Mi", 10 * 2**20), ("1.5Gi", 3 * 2**29), ("2k", 2000), ("1E", 10**18), (7, 7)],
        *[("12e3", 12_000), ("1500m", 2), ("0", 0), ("9e99", 2**63 - 1)],
    ],
)
def test_quantities(quantity, size):
    assert ephemeral_storage_limit({"containers": [limited(quantity)]}) == size


@pytest.mark.parametrize(
    ("spec", "limit"),
    [
        ({"containers": [{}], "overhead": {"ephemeral-storage": 5}}, None),
        ({"containers": [limited(1), {}, limited(2)], "overhead": {"ephemeral-storage": 5}}, 8),
        ({"containers": [limited(1)], "initContainers": [limited(9), limited(4)]}, 9),
        ({"containers": [limited(5)], "initContainers": [limited(6), sidecar(2)]}, 7),
        ({"containers": [limited(5)], "initContainers": [sidecar(2), limited(6)]}, 8),
    ],
)
def test_it_is_the_most_that_runs_together(spec, limit):
    assert ephemeral_storage_limit(spec) == limit


@pytest.mark.parametrize("fields", [limited("10MB"), limited("-1"), {"resources": "none"}])
def test_a_malformed_limit_is_an_error(fields):
    with pytest.raises(ConfigError, match=r"is not a quantity|containers\[0\].resources"):
        parse_manifest(manifest("a", "true", **fields))


async def test_a_local_pod_has_it(nursery, tmp_path):
    runtime = ProcessRuntime(tmp_path, [parse_manifest(manifest("a", "true", **limited("1Ki")))])
    await nursery.start(runtime.run)
    assert [pod.ephemeral_storage_limit for pod in await runtime.pods()] == [1024]


@pytest.mark.lab
async def test_a_new_pod_has_it_by_either_way_in(nursery, admin, start_pod):
    await nursery.start((runtime := ClusterCriRuntime(None, None, RUNTIME_ENDPOINT)).run)
    await runtime.pods()
    name = await trio.to_thread.run_sync(start_pod, limited("10Mi"))
    field = "-ojsonpath={.status.containerStatuses[0].containerID}"
    container_id = admin.output("get", "pod", name, field).partition("://")[2]
    found = await CallTargets(runtime).find(StreamingCall(Request(verb="exec"), container_id))
    (listed,) = [pod for pod in await runtime.pods() if pod.name == name]
    assert found.pod.ephemeral_storage_limit == listed.ephemeral_storage_limit == 10 * 2**20
