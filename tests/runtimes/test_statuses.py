"""A status call that fails or hangs affects only the container or sandbox that it is about."""

import json

import grpc
import pytest
import trio

from streamsrv.common.errors import StreamError
from streamsrv.protocols.grpc import Code
from streamsrv.server.runtime.cri import api_pb2 as api
from streamsrv.server.runtime.cri import inventory as inventory_module
from streamsrv.server.runtime.cri.inventory import Inventory
from streamsrv.server.runtime.cri.rpc import RpcError
from tests.support.tools import RUNTIME_ENDPOINT
from tests.support.waiting import wait_until
from .fake_cri import FakeCri, hang


@pytest.mark.lab
@pytest.mark.parametrize(
    ("fault", "flavour"), [("INTERNAL", "spdy"), ("NOT_FOUND", "websocket"), ("hang", "websocket")]
)
@pytest.mark.sampled
def test_other_pods_are_served(serve, connect, admin, tmp_path, fault, flavour):
    web = admin.output("get", "pod/web", "-ojsonpath={.status.containerStatuses[0].containerID}")
    broken = {web.partition("://")[2]}

    def answer(method, request, context):
        asked = api.StatusRequest.FromString(request) if method == "ContainerStatus" else None
        if asked and asked.id in broken and fault == "hang":
            hang(context)
        elif asked and asked.id in broken and asked.verbose:
            context.abort(grpc.StatusCode[fault], "no spec")

    with FakeCri(tmp_path / "cri.sock", answer, RUNTIME_ENDPOINT) as cri:
        server = serve("--runtime=cri", f"--runtime-endpoint={cri.endpoint}")
        kubectl = connect(server, flavour)
        assert kubectl.sh("echo hi") == "hi\n"
        server.wait_for_log("default/sleeper/main goes direct")
        [status] = json.loads(kubectl.output("get", "pod/web", "-ojson"))["status"][
            "containerStatuses"
        ]
        assert (status["name"], list(status["state"])) == ("main", ["running"])
        if fault != "hang":
            assert kubectl.sh("hostname", "web") == "web\n"
            server.wait_for_log("default/web/main goes via stream")
            assert kubectl.run("logs", "web").returncode == 0
        wait_until(lambda: f"cannot get the status of {min(broken)}" in server.log)
        broken.clear()
        assert kubectl.sh("hostname", "web") == "web\n"
        server.wait_for_log("default/web/main goes direct")


class Node:
    """Takes the place of `rpc.call`. Pod N has the sandbox `sN` and the container `cN`."""

    def __init__(self, pods):
        self.pods, self.faults, self.state = range(pods), {}, api.CONTAINER_RUNNING

    async def __call__(self, path, method, request, answer):
        await trio.sleep(0.001)
        if method == "ListContainers":
            common = {"metadata": {"name": "main"}, "state": self.state, "created_at": 1}
            items = [{"id": f"c{n}", "pod_sandbox_id": f"s{n}", **common} for n in self.pods]
            return answer(containers=items)
        if method == "ListPodSandbox":
            return answer(items=[{"id": f"s{n}", "metadata": {"uid": str(n)}} for n in self.pods])
        if (fault := self.faults.get(request.id)) == "hang":
            await trio.sleep_forever()
        elif fault:
            raise fault
        status = {"id": request.id}
        if method == "ContainerStatus":
            status |= {"metadata": {"name": "main"}, "state": self.state}
        return answer(status=status, info={"info": '{"pid": 7}'} if request.verbose else {})


@pytest.fixture
def node(monkeypatch):
    monkeypatch.setattr(inventory_module, "call", node := Node(50))
    return node


def lacking(inventory):
    items = {**inventory.runs, **inventory.sandboxes}
    assert all(bool(item.error) != bool(item.info.pid) for item in items.values())
    return {item_id for item_id, item in items.items() if item.error}


async def timed_refresh(inventory):
    began = trio.current_time()
    await inventory.refresh()
    duration = trio.current_time() - began
    await trio.sleep(1)
    return duration


@pytest.mark.parametrize("item", ["c3", "s3"])
@pytest.mark.parametrize("fault", ["hang", StreamError("broken"), OSError(24, "too many")], ids=str)
async def test_it_is_listed_costs_little_and_recovers(node, autojump_clock, item, fault):
    inventory, node.faults = Inventory(""), {item: fault}
    first, *later = [await timed_refresh(inventory) for _ in range(60)]
    assert (len(inventory.pods), lacking(inventory)) == (50, {item})
    assert inventory.pods["3"].containers[0].state == "running"
    assert first < 2.1 and max(later) < 0.15 and sum(later) < 1
    node.faults = {}
    await trio.sleep(30)
    await inventory.refresh()
    assert not lacking(inventory)


async def test_many_that_hang_do_not_keep_the_others_from_their_turn(node, autojump_clock):
    inventory, node.faults = Inventory(""), {f"s{n}": "hang" for n in range(40)}
    for _ in range(3):
        await timed_refresh(inventory)
    assert lacking(inventory) == node.faults.keys()


async def test_an_exit_code_that_is_not_known_is_not_made_up(node, autojump_clock):
    inventory, node.faults, node.state = Inventory(""), {"c3": "hang"}, api.CONTAINER_EXITED
    await inventory.refresh()
    [container] = inventory.pods["3"].containers
    assert (container.exit_code, container.reason) == (None, "ContainerStatusUnknown")


async def test_what_was_removed_after_it_was_listed_is_left_out(node, autojump_clock, caplog):
    inventory, node.faults = (
        Inventory(""),
        dict.fromkeys(["c3", "s4"], RpcError(Code.NOT_FOUND, "")),
    )
    await inventory.refresh()
    assert (inventory.pods["3"].containers, "4" in inventory.pods) == ((), False)
    assert not caplog.records
