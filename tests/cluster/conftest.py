import socket
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.kubectl import Kubectl
from tests.support.node import LabNode, api, registered_node, unique
from tests.support.waiting import wait_until
from .support import RBAC, is_allowed


@pytest.fixture(scope="session")
def node(tmp_path_factory):
    """Shared, so a test may add pods but not stop it."""
    with registered_node(tmp_path_factory.mktemp("node")) as node:
        yield node


@pytest.fixture
def kubectl(node):
    with Kubectl(node.kubeconfig) as kubectl:
        yield kubectl


@pytest.fixture
def new_node(tmp_path):
    """For this test alone, and not started. It retries failed calls without the usual pauses."""
    program = [sys.executable, Path(__file__).with_name("quick_retries.py")]
    with LabNode(tmp_path / "node", program) as node:
        yield node


@pytest.fixture
def port():
    """A number that stays this test's, while a pod may listen on it with SO_REUSEADDR."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture
def create():
    """Create an object that is deleted after the test."""
    with ExitStack() as stack:

        def create(path, body):
            made = api("POST", path, body)
            stack.callback(api, "DELETE", f"{path}/{made['metadata']['name']}")
            return made

        yield create


@pytest.fixture
def grant(create):
    """Give a user RBAC rules, and wait until they hold."""

    def grant(user, *rules):
        metadata = {"name": unique("role")}
        create(f"{RBAC}/clusterroles", {"metadata": metadata, "rules": rules})
        binding = {"roleRef": {"kind": "ClusterRole", **metadata}, "metadata": metadata}
        subjects = [{"kind": "User", "name": user}]
        create(f"{RBAC}/clusterrolebindings", binding | {"subjects": subjects})
        verb, resource, group = (rules[0][key][0] for key in ("verbs", "resources", "apiGroups"))
        wait_until(lambda: is_allowed(user, verb, resource, group))

    return grant


class Account(NamedTuple):
    user: str
    token: str

    @property
    def bearer(self):
        return {"Authorization": f"Bearer {self.token}"}


@pytest.fixture
def account(create, grant):
    """A new service account with these rules, and a token of it."""

    def account(*rules):
        path, name = "/api/v1/namespaces/default/serviceaccounts", unique("account")
        create(path, {"metadata": {"name": name}})
        token = api("POST", f"{path}/{name}/token", {"spec": {}})["status"]["token"]
        user = f"system:serviceaccount:default:{name}"
        if rules:
            grant(user, *rules)
        return Account(user, token)

    return account
