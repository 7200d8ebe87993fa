"""A release's flags and public names remain, and its examples run unchanged."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import trio

import streamsrv
from tests.support.tools import STREAMSRV

from .release import RELEASES, differences, output_of


@pytest.fixture(scope="session")
def interface():
    return json.loads(output_of(sys.executable, "-P", RELEASES.parent / "interface.py"))


@pytest.mark.parametrize("part", ["cli", "library"])
def test_nothing_is_gone_or_changed_and_nothing_more_is_required(release, interface, part):
    released = json.loads((release / "interface.json").read_text())
    assert differences(released[part], interface[part]) == []


def test_the_comparison_allows_only_new_keys():
    released = {"a": {"b": 0, "c": [1]}}
    assert not differences(released, {"a": {"new": 1, "b": 0, "c": [1]}})
    for changed in {"c": [1]}, {"b": 0.0, "c": [1]}, {"b": 0, "c": [2]}, {"b": 0, "c": [1, 2]}:
        assert len(differences(released, {"a": changed})) == 1


async def test_attributes_that_no_class_declares(tmp_path):
    class Empty(streamsrv.Runtime):
        exec = None

        async def pods(self):
            return []

    settings = streamsrv.Settings(listen="127.0.0.1:0", state_dir=tmp_path)
    async with streamsrv.open_server(Empty(), settings) as server:
        assert server.url == f"https://127.0.0.1:{server.port}"
        assert server.kubeconfig == tmp_path / "kubeconfig"
    assert streamsrv.Refused(403, "no").status == 403


def test_variables_and_spellings_that_no_flag_declares(server, tmp_path):
    env = {"HOME": str(tmp_path), "STREAMSRV_STATE_DIR": str(server.state)}
    argv = ["-n=other", "exec", "pair", "--container", "two", "--stdin=false", "--", "echo", "in"]
    assert output_of(*STREAMSRV, *argv, env=env) == "in\n"
    assert "_STREAMSRV_COMPLETE" in output_of(*STREAMSRV, "completion", "bash")


def test_the_client_example(release, server):
    env = os.environ | {"KUBECONFIG": str(server.kubeconfig)}
    output = output_of(sys.executable, release / "examples/client.py", "sleeper", env=env)
    assert output == "HELLO, exit code 0\n3\n2\n1\nexit code 7\n"


def test_the_fake_cluster_example(release, tmp_path):
    example = tmp_path / "test_example.py"  # away from this project's pytest configuration
    example.write_bytes((release / "examples/test_with_fake_cluster.py").read_bytes())
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert "3 passed" in output_of(sys.executable, "-m", "pytest", example, cwd=tmp_path, env=env)


def test_the_embedded_server_example(release, tmp_path):
    argv = [sys.executable, release / "examples/embedded_server.py", tmp_path]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as server:
        try:
            client = streamsrv.Client(Path(shlex.split(server.stdout.readline())[2]))
            command = ["sh", "-c", "cat; exit 3"]
            result = trio.run(lambda: client.run("sandbox", command, stdin=b"hi"))
            assert (result.exit_code, result.stdout) == (3, b"hi")
        finally:
            server.kill()


def test_every_example_is_run_here(release):
    for example in release.glob("examples/*.py"):
        assert f'"examples/{example.name}"' in Path(__file__).read_text()
