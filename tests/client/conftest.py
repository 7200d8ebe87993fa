import json

import pytest

from streamsrv.testing import fake_cluster  # noqa: F401
from tests.support.server import ServerProcess
from tests.support.tools import LAB
from tests.support.waiting import wait_until
from .gateway import Gateway
from .remote import lab_pod, local_pod, remote  # noqa: F401
from .support import PODS, SERVERS_AND_TRANSPORTS, Cli


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("client"), "--pods", PODS) as server:

        def all_running():
            pods = json.loads(server.request("/api/v1/pods").body)["items"]
            statuses = [status for pod in pods for status in pod["status"]["containerStatuses"]]
            return all("running" in status["state"] for status in statuses)

        wait_until(all_running)  # the server is ready once each pod's first container has started
        yield server


@pytest.fixture
def cli(server):
    with Cli(server.kubeconfig) as cli:
        yield cli


@pytest.fixture
def fake_cli(fake_cluster):  # noqa: F811
    with Cli(fake_cluster.kubeconfig) as cli:
        yield cli


@pytest.fixture
def lab_cli():
    with Cli(LAB / "admin.kubeconfig") as cli:
        yield cli


@pytest.fixture(params=SERVERS_AND_TRANSPORTS)
def each_cli(request):
    """The `streamsrv` command, for each server with each transport that the server supports."""
    where, transport = request.param
    cli = request.getfixturevalue("lab_cli" if where == "lab" else "cli")
    cli.argv.append(f"--transport={transport}")
    return cli


@pytest.fixture
async def gateway(server, tmp_path, nursery):
    return await Gateway(server, tmp_path).start(nursery)


@pytest.fixture(params=["ours", pytest.param("stock", marks=pytest.mark.lab)])
def kubeconfig(request):
    if request.param == "stock":
        return LAB / "admin.kubeconfig"
    return request.getfixturevalue("server").kubeconfig
