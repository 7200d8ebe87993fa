import pytest

from streamsrv.testing import fake_cluster  # noqa: F401
from tests.support.server import ServerProcess
from tests.support.tools import LAB

from .gateway import Gateway
from .support import PODS, WIRES, Cli


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("client"), "--pods", PODS) as server:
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


@pytest.fixture(params=WIRES)
def wired(request):
    """The command, on each server with each transport that it has."""
    where, transport = request.param
    cli = request.getfixturevalue("lab_cli" if where == "lab" else "cli")
    cli.argv.append(f"--transport={transport}")
    return cli


@pytest.fixture
async def gateway(server, tmp_path, nursery):
    return await Gateway(server, tmp_path).start(nursery)
