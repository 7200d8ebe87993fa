"""The recipes of docs/client.md, run as they are written there, with the real programs."""

import getpass
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tools import ROOT, TOOLS, need
from tests.support.waiting import wait_until
from .test_cp import tree

PROGRAMS = TOOLS / "recipes/bin"


@pytest.fixture
def sh(serve, tmp_path):
    """Runs a line of shell in a folder, which the pods `web` and `db` have as theirs too."""
    for name in "rsync", "ssh", "sshd", "sqlite3":
        need(name, PROGRAMS / name)
    path = f"{PROGRAMS}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    container = f"""{{name: main, command: [sleep, inf], workingDir: "{tmp_path}",
        env: [{{name: PATH, value: "{path}"}}]}}"""
    pod = "{{apiVersion: v1, kind: Pod, metadata: {{name: {}}}, spec: {{containers: [{}]}}}}\n---\n"
    (pods := tmp_path / "pods.yaml").write_text(
        pod.format("web", container) + pod.format("db", container)
    )
    env = os.environ | {"PATH": path, "KUBECONFIG": str(serve("--pods", pods).kubeconfig)}

    def run(line, check=True):
        argv = ["bash", "-c", line]
        done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, timeout=120)
        assert not (check and done.returncode), done.stderr
        return done

    return run


def recipe(program):
    recipes = (ROOT / "docs/client.md").read_text().partition("## Recipes")[2]
    return next(text for text in re.findall(r"```sh\n(.*?)```", recipes, re.S) if program in text)


def test_rsync_into_a_pod(sh, tmp_path):
    sh("mkdir -p site/sub; head -c 3000000 /dev/urandom > site/big; echo a > site/sub/gone")
    line = recipe("rsync").replace("/srv/site", f"{tmp_path}/served")
    for change in "true", "rm site/sub/gone; echo more >> site/big":
        sh(f"{change}; {line}")
        assert tree(tmp_path / "served") == tree(tmp_path / "site")


def test_ssh_through_a_forward(sh, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    sh("ssh-keygen -q -t ed25519 -N '' -f host; ssh-keygen -q -t ed25519 -N '' -f user")
    settings = f"HostKey={tmp_path}/host AuthorizedKeysFile={tmp_path}/user.pub StrictModes=no"
    settings += f" PidFile=none ListenAddress=127.0.0.1:{port}"
    sshd = f"{PROGRAMS}/sshd -De -f /dev/null " + " ".join(f"-o{s}" for s in settings.split())
    if os.geteuid() == 0:  # sshd then wants a user and a folder of its own; only it sees them
        sh("(cat /etc/passwd; echo sshd:x:65533:65533::/:/bin/false) > passwd")
        sh("echo 'root:*:1::::::' > shadow")
        mounts = "mount -B passwd /etc/passwd; mount -B shadow /etc/shadow; "
        mounts += "mount -t tmpfs -o mode=755 tmpfs /var"
        sshd = f"unshare --mount sh -ec '{mounts}; mkdir /var/empty; exec {sshd}'"
    sh(f"streamsrv exec --job sshd --detach web -- {sshd}")
    wait_until(lambda: sh(f"true > /dev/tcp/127.0.0.1/{port}", check=False).returncode == 0)
    flags = f"-F none -p {port} -i user -oUserKnownHostsFile=known -oStrictHostKeyChecking=no"
    line = recipe("ProxyCommand").strip().replace("ssh ", f"ssh {flags} ", 1)
    line = line.replace("dev@", f"{getpass.getuser()}@")
    done = sh(f"head -c 3000000 /dev/zero | {line} 'wc -c; exit 3'", check=False)
    sh("streamsrv job kill web sshd")
    assert (done.returncode, done.stdout) == (3, b"3000000\n"), done.stderr


def test_a_database_dump_piped_out(sh, tmp_path):
    rows = "create table t as select value, randomblob(100) from generate_series(1, 20000)"
    sh(f"sqlite3 shop.db '{rows}'")
    sh(line := recipe("sqlite3").replace("/data/", ""))
    sh("gunzip < shop.sql.gz | sqlite3 restored.db; rm shop.sql.gz")
    assert sh("sqlite3 restored.db .sha3sum").stdout == sh("sqlite3 shop.db .sha3sum").stdout
    assert sh(line.replace(" db ", " gone "), check=False).returncode
    assert not (tmp_path / "shop.sql.gz").exists()
