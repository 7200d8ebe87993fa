import tarfile

import pytest

from .cases import AuditedServer, wait_for_pods
from .release import RELEASES, python_with

collect_ignore = ["releases"]


@pytest.fixture(scope="session", params=sorted(path.name for path in RELEASES.iterdir()))
def release(request):
    """The folder of one release's fixtures."""
    return RELEASES / request.param


@pytest.fixture(scope="session")
def released_code(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(release / "client.tar.xz") as archive:
        for member in archive:
            (path := folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(member).read())
    return folder


@pytest.fixture(scope="session")
def server(released_code, tmp_path_factory):
    """Today's server."""
    folder = tmp_path_factory.mktemp("compat") / "server"
    with AuditedServer(folder, python_with(released_code)) as server:
        wait_for_pods(server)
        yield server
