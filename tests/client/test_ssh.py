"""OpenSSH's own programs, git, rsync and Ansible, against pods that have no sshd."""

import os
import random
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.conform.proxies import is_listening
from tests.streams.tcp import receive, send_and_end
from tests.support.cutter import Cutter
from tests.support.terminal import Terminal
from tests.support.tools import LAB, TOOLS, need
from tests.support.waiting import wait_until
from .support import Cli
from .test_cp import tree

PROGRAMS = TOOLS / "recipes/bin"
DATA = random.Random(1).randbytes(5_000_000)


class User(ExitStack):
    """Someone who has put the output of `streamsrv ssh-config` into the file `$CONFIG`."""

    def __init__(self, kubeconfig, folder):
        super().__init__()
        self.folder = folder
        config = folder / "ssh_config"
        config.write_text(Cli(kubeconfig).output("ssh-config", "--kubeconfig", kubeconfig))
        path = f"{need('ssh', PROGRAMS / 'ssh').removesuffix('/ssh')}:{Path(sys.executable).parent}"
        self.env = os.environ | {"PATH": f"{path}:{os.environ['PATH']}", "CONFIG": str(config)}
        self.ssh = ["ssh", "-F", str(config)]

    def share_connection(self, host):
        with (self.folder / "ssh_config").open("a") as config:
            config.write(f"  ControlPath {self.enter_context(tempfile.TemporaryDirectory())}/%n\n")
            config.write('  SetEnv A="b c"\n')
        self.start("-MN", host)
        wait_until(lambda: not self.run(f"ssh -F $CONFIG -O check {host}", check=False).returncode)

    def run(self, line, input=b"", check=True):
        options = {"cwd": self.folder, "env": self.env, "capture_output": True, "timeout": 120}
        done = subprocess.run(["bash", "-c", line], input=input, **options)
        assert not (check and done.returncode), done.stderr
        return done

    def start(self, *arguments):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = subprocess.Popen([*self.ssh, *arguments], env=self.env, **pipes)
        self.enter_context(process)
        self.callback(process.kill)
        return process


@pytest.fixture
def user(kubeconfig, tmp_path):
    with User(kubeconfig, tmp_path) as user:
        user.share_connection("sleeper.pod")
        yield user


@pytest.fixture
def local_user(server, tmp_path):
    """Its pods have this machine's files, programs and loopback."""
    with User(server.kubeconfig, tmp_path) as user:
        user.share_connection("sleeper.pod")
        yield user


def test_commands_and_terminals(user):
    line = """ssh -F $CONFIG sleeper.pod 'cat; echo "$A" >&2; exit 3'"""
    done = user.run(line, DATA, check=False)
    assert (done.returncode, done.stdout == DATA, done.stderr) == (3, True, b"b c\n")
    file = user.run("ssh -F $CONFIG sleeper.pod mktemp").stdout.decode().strip()
    user.run(f"ssh -F $CONFIG sleeper.pod 'exec cat > {file}'", DATA)
    assert user.run(f"ssh -F $CONFIG sleeper.pod 'cat {file}; rm {file}'").stdout == DATA
    with Terminal([*user.ssh, "sleeper.pod"], 30, 100, user.env | {"TERM": "vt100"}) as terminal:
        terminal.type(b"echo $TERM $(stty size)\n")
        terminal.expect(b"vt100 30 100")
        terminal.type(b"until stty size | grep 40; do sleep 0.05; done; exit 7\n")
        terminal.resize(40, 120)
        terminal.expect(b"40 120")
        assert terminal.finish() == 7


def test_names_of_namespaces_and_containers(server, cli, tmp_path):
    with User(server.kubeconfig, tmp_path) as user:
        assert user.run("ssh -F $CONFIG first@pair.shop.pod 'echo $WHO'").stdout == b"first\n"
        done = user.run("ssh -F $CONFIG nobody.pod true", check=False)
        assert (done.returncode, b'"nobody" not found' in done.stderr) == (255, True)
    cli.env["PATH"] = user.env["PATH"]
    assert cli.output("ssh", "-n", "shop", "pair", "--", "echo", "$WHO") == "second\n"


def test_a_cut_is_255_and_no_end_of_input(server, tmp_path):
    with (
        Cutter.before(server.kubeconfig, tmp_path, allowance=lambda: 1_000_000) as cutter,
        User(cutter.kubeconfig, tmp_path) as user,
    ):
        user.share_connection("sleeper.pod")
        (tmp_path / "big").write_bytes(DATA)
        done = user.run(f"ssh -F $CONFIG sleeper.pod cat {tmp_path}/big", check=False)
        assert (done.returncode, b"streamsrv: " in done.stderr) == (255, True)
        for paths in f"big sleeper.pod:{tmp_path}/copy", f"sleeper.pod:{tmp_path}/big copy":
            assert user.run(f"scp -F $CONFIG {paths}", check=False).returncode
        script = f"cd {tmp_path}; echo $$; cat > part && mv part whole"
        killed = user.start("-oControlPath=none", "sleeper.pod", script)
        pid = int(killed.stdout.readline())
        os.write(killed.stdin.fileno(), b"half")
        wait_until(lambda: (tmp_path / "part").exists() and (tmp_path / "part").read_text())
        killed.kill()
        wait_until(lambda: not Path(f"/proc/{pid}").exists())
        assert not (tmp_path / "whole").exists()


@pytest.mark.sampled
def test_scp_and_sftp(user, tmp_path):
    (source := tmp_path / "source").joinpath("sub/empty").mkdir(parents=True)
    for name, data in {"big": DATA, "none": b"", "sub/-a b'*": b"odd", "locked": b"x"}.items():
        (source / name).write_bytes(data)
    (source / "locked").chmod(0o400)
    os.utime(source / "big", (10**9, 10**9))
    there = user.run("ssh -F $CONFIG sleeper.pod mktemp -d").stdout.decode().strip()
    for flags in "-rp", "-rpO":  # -O is the protocol of OpenSSH before 9.0
        user.run(f"scp -F $CONFIG {flags} source sleeper.pod:{there}/{flags}")
        user.run(f"scp -F $CONFIG {flags} sleeper.pod:{there}/{flags} ./{flags}")
        assert tree(back := tmp_path / flags) == tree(source)
        assert (back / "locked").stat().st_mode & 0o777 == 0o400
        assert (back / "big").stat().st_mtime == 10**9
    (tmp_path / "resumed").write_bytes(DATA[:1_000_001])
    script = f"""cd {there}
        mkdir new
        put resumed new/file
        reput source/big new/file
        rename new/file moved
        ln -s moved link
        chmod 640 link
        reget link resumed
        rmdir new
        -rm none
        ls -ln"""
    done = user.run("sftp -F $CONFIG -b - sleeper.pod", script.encode())
    assert (tmp_path / "resumed").read_bytes() == DATA and b"No such file" in done.stderr
    rows = [row for row in map(bytes.split, done.stdout.splitlines()) if row[0] != b"sftp>"]
    assert [(row[0], row[4]) for row in rows if row[-1] == b"moved"] == [
        (b"-rw-r-----", b"5000000")
    ]
    assert b"No such file" in user.run("scp -F $CONFIG sleeper.pod:/none .", check=False).stderr
    user.run(f"ssh -F $CONFIG sleeper.pod rm -rf {there}")


def test_git_rsync_and_ansible(local_user, tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/big").write_bytes(DATA)
    local_user.run(f"""set -e
        export GIT_SSH_COMMAND="ssh -F $CONFIG"
        git init -q --bare -b main remote.git; git init -q -b main work; git -C work add big
        git -C work -c user.name=a -c user.email=a@example.com commit -qm first
        git -C work push -q sleeper.pod:$PWD/remote.git main
        git clone -q sleeper.pod:$PWD/remote.git clone
        rsync -a -e "ssh -F $CONFIG" --rsync-path {PROGRAMS}/rsync work/big sleeper.pod:$PWD/synced
        export ANSIBLE_SSH_ARGS="-F $CONFIG" ANSIBLE_HOME=$PWD LC_ALL=C.UTF-8
        ANSIBLE_REMOTE_TMP=$PWD/tmp ansible all -i sleeper.pod, -m copy \\
            -e ansible_python_interpreter={sys.executable} -a "src=work/big dest=$PWD/copied" """)
    for name in "clone/big", "synced", "copied":
        assert (tmp_path / name).read_bytes() == DATA


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def through_socks(port, host, remote):
    sock = socket.create_connection(("127.0.0.1", port), 30)
    sock.sendall(b"\5\1\0")
    assert sock.recv(2) == b"\5\0"
    sock.sendall(b"\5\1\0\3%c%b%b" % (len(host), host.encode(), remote.to_bytes(2)))
    assert sock.recv(10, socket.MSG_WAITALL)[:2] == b"\5\0"
    return sock


@pytest.mark.lab
def test_what_an_editor_does_on_a_stock_cluster(tmp_path):
    """VS Code's Remote-SSH sends a script that starts a server, and reaches that by -D or -L."""
    remote, socks, local, other = random.randrange(20000, 30000), *(free_port() for _ in range(3))
    with User(LAB / "admin.kubeconfig", tmp_path) as user:
        forwards = f"-L{local}:localhost:{remote}", f"-L{other}:other:80", "-R0:localhost:1"
        editor = user.start("-T", f"-D{socks}", *forwards, "sleeper.pod", "sh")
        script = f"""httpd -f -p 127.0.0.1:{remote} -h /etc &
            until netstat -tln | grep -q :{remote}; do sleep 0.05; done
            echo listening=={remote}\n"""
        os.write(editor.stdin.fileno(), script.encode())
        assert editor.stdout.readline() == b"listening==%d\n" % remote
        direct = socket.create_connection(("127.0.0.1", local), 30)
        for sock in through_socks(socks, "127.0.0.1", remote), direct:
            with sock:
                sock.sendall(b"GET /passwd HTTP/1.0\r\n\r\n")
                assert b"root:x:0" in receive(sock)
        with socket.create_connection(("127.0.0.1", other), 30) as sock:
            assert sock.recv(1) == b""
        errors = editor.communicate(b"kill $!\n", 30)[1].decode()
        assert editor.returncode == 0
    for what in "cannot listen on the pod's port 0", "cannot forward to other:80":
        assert f"{what}: it needs streamsrv on the pod's node" in errors


def test_forwards_where_the_node_has_tunnels(local_user):
    with socket.create_server(("127.0.0.2", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(30)
        there, socks, local = listener.getsockname()[1], free_port(), free_port()
        forwards = f"-D{socks} -L{local}:127.0.0.2:{there} -R0:127.0.0.2:{there}"
        remote = int(local_user.run(f"ssh -F $CONFIG -O forward {forwards} sleeper.pod").stdout)
        for connect in [
            lambda: socket.create_connection(("127.0.0.1", local), 30),
            lambda: socket.create_connection(("127.0.0.1", remote), 30),
            lambda: through_socks(socks, "127.0.0.2", there),
        ]:
            with connect() as near, listener.accept()[0] as far:
                for sender, receiver in (near, far), (far, near):
                    pool.submit(send_and_end, sender, DATA)
                    assert receive(receiver) == DATA
        local_user.run("ssh -F $CONFIG -O exit sleeper.pod")
        wait_until(lambda: not is_listening(remote))
