"""Test code that uses the official Python client, with no cluster: pytest THIS_FILE"""

import pytest
from kubernetes import client, config
from kubernetes.stream import stream
from websocket import WebSocketConnectionClosedException

pytest_plugins = ["streamsrv.testing"]


def dump_database(kubeconfig):
    """The code under test."""
    api = client.CoreV1Api(config.new_client_from_config(str(kubeconfig)))
    session = stream(
        api.connect_get_namespaced_pod_exec,
        "db",
        "shop",
        command=["pg_dump", "orders"],
        stdout=True,
        stderr=True,
        _preload_content=False,
    )
    try:
        session.run_forever(timeout=30)
    except WebSocketConnectionClosedException:
        raise RuntimeError("the dump was cut short") from None
    if session.returncode != 0:
        raise RuntimeError(session.read_stderr())
    return session.read_stdout()


@pytest.fixture
def cluster(fake_cluster):
    fake_cluster.add_pod("db", namespace="shop")
    return fake_cluster


def test_a_dump_is_returned(cluster):
    cluster.script(["pg_dump", "orders"], stdout="CREATE TABLE orders ();\n")
    assert dump_database(cluster.kubeconfig) == "CREATE TABLE orders ();\n"
    assert [call.pod for call in cluster.calls] == ["db"]


def test_a_failure_is_raised(cluster):
    cluster.script(stderr="no such database", exit_code=1)
    with pytest.raises(RuntimeError, match="no such database"):
        dump_database(cluster.kubeconfig)


def test_half_a_dump_is_not_taken_for_a_whole_one(cluster):
    cluster.script(stdout="CREATE TA", drop=True)
    with pytest.raises(RuntimeError, match="cut short"):
        dump_database(cluster.kubeconfig)
