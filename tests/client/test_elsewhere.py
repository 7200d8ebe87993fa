"""The client without Linux's own calls. No other system is really run."""

import sys
from pathlib import PureWindowsPath

import pytest

from streamsrv.client.cp import unpacking
from tests.support.tools import ROOT
from .test_library import python

ELSEWHERE = ROOT / "tests/client/elsewhere.py"


def test_the_command(fake_cluster, cli, fake_cli, tmp_path):
    cli.argv = fake_cli.argv = [sys.executable, "-P", ELSEWHERE, "-"]
    assert "port-forward" in cli.output("--help")
    assert cli.output("exec", "-it", "sleeper", "--", "cat", input=b"x" * 10**6) == "x" * 10**6
    assert cli.output("logs", "-nshop", "-lapp=pair", "-cfirst") == "1\n2\n3\n"
    (tmp_path / "a").write_text("text")
    cli.output("cp", tmp_path / "a", f"sleeper:{tmp_path}/b")
    cli.output("cp", "--transport=h2", f"sleeper:{tmp_path}/b", tmp_path / "c")
    assert (tmp_path / "c").read_text() == "text"
    fake_cluster.script_port(80, response="page")
    assert fake_cli.output("port-forward", "--stdio", "demo", "80") == "page"


def test_the_library_which_loads_none_of_the_server(fake_cluster, fake_cli):
    fake_cluster.script(stdout="out")
    fake_cluster.script_port(80, response="page")
    script = """if True:
        import streamsrv.sync, streamsrv.aio
        client = streamsrv.sync.Client()
        with client.forward("demo", 80) as port, socket.create_connection(("localhost", port)) as s:
            print(client.run("demo", ["x"], workdir="/").stdout, s.recv(4), *sys.modules)"""
    out, page, *modules = python("-P", ELSEWHERE, script, env=fake_cli.env).split()
    assert (out, page) == ("b'out'", "b'page'")
    parts = {name.split(".")[1] for name in modules if name.startswith("streamsrv.")}
    assert not parts & {"api", "http", "jobs", "runtime", "server", "session", "unix", "observe"}


@pytest.mark.parametrize("name", ["a/..\\..\\b", "a/C:b", "\\b", "a/\\\\host\\share"])
def test_a_name_that_would_escape_on_windows_is_refused_there(monkeypatch, name):
    assert unpacking._is_portable(name)
    monkeypatch.setattr(unpacking, "PurePath", PureWindowsPath)
    assert not unpacking._is_portable(name)
