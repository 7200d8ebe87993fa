import os
import random
import signal
import subprocess
import time

import pytest

from tests.support.waiting import wait_until
from .support import TRANSPORTS, Cli


def test_every_byte_and_the_exit_code_arrive(each_cli):
    data = random.Random(1).randbytes(3_000_000)
    script = "cat; echo oops >&2; exit 3"
    done = each_cli.run("exec", "-i", "pod/sleeper", "--", "sh", "-c", script, input=data)
    assert done.stdout == data
    assert (done.returncode, done.stderr) == (3, b"oops\ncommand terminated with exit code 3\n")


def test_arguments_arrive_as_they_are(cli):
    words = ["", "a b", "--", "-n=x", "$HOME&+%41", "é", os.fsdecode(b"\xff")]
    done = cli.run("exec", "sleeper", "--", "printf", "[%s]", *words)
    assert done.stdout == os.fsencode("".join(f"[{word}]" for word in words))


def test_the_default_container_is_the_one_that_the_pod_marks(cli):
    done = cli.run("-n", "shop", "exec", "pair", "--", "printenv", "WHO")
    assert done.stdout == b"second\n"
    assert done.stderr == b'Defaulted container "second" out of: first, second\n'


def test_flags_may_be_spelled_as_for_kubectl(cli):
    flags = ["-n=shop", "-c=first", "--stdin=true", "--tty=false"]
    script = 'read line; echo "$WHO $line"'
    assert cli.output("exec", "pair", *flags, "--", "sh", "-c", script, input=b"x\n") == "first x\n"


def test_without_a_terminal_it_goes_on_without_one(cli):
    done = cli.run("exec", "-it", "sleeper", "--", "cat", input=b"a\n")
    assert (done.returncode, done.stdout) == (0, b"a\n")
    assert b"Unable to use a TTY" in done.stderr


def test_input_that_never_ends_does_not_hold_it_up(cli):
    assert cli.start("exec", "-i", "sleeper", "--", "true").wait(30) == 0


def test_a_closed_output_ends_it_quietly(cli):
    process = cli.start("exec", "sleeper", "--", "yes")
    process.stdout.read(1)
    process.stdout.close()
    assert (process.wait(30), process.stderr.read()) == (-signal.SIGPIPE, b"")


def test_output_that_cannot_be_written_is_a_failure(cli):
    with open("/dev/full", "wb") as full:
        process = cli.start("exec", "sleeper", "--", "echo", "hi", stdout=full)
    assert process.wait(30) == 1
    assert b"No space left" in process.stderr.read()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_session_with_no_status_is_a_failure(fake_cluster, fake_cli, transport):
    fake_cluster.script(stdout="half", drop=True)
    done = fake_cli.run("exec", "--transport", transport, "demo", "--", "dump")
    assert (done.returncode, done.stdout) == (1, b"half")
    assert b"without a status" in done.stderr
    assert len(fake_cluster.calls) == 1


@pytest.mark.parametrize(
    ("transport", "protocol", "code"),
    [("auto", "v3", 1), ("spdy", "channel.k8s.io", 1), ("websocket", "v4.base64", 3)],
)
def test_the_protocol_can_be_chosen(cli, transport, protocol, code):
    flags = ["--transport", transport, "--protocol", protocol]
    done = cli.run("exec", *flags, "sleeper", "--", "sh", "-c", "echo hi; exit 3")
    assert (done.returncode, done.stdout) == (code, b"hi\n")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("exec nobody -- true", 'pods "nobody" not found in the namespace default; check'),
        ("exec sleeper -- no-such-program", "no-such-program"),
        ("exec sleeper sh -c date", "put the command after --"),
        ("exec secret/web -- true", "write NAME, or KIND/NAME"),
        ("exec sleeper --transport h2 --protocol v2 -- true", "there is v5.channel.k8s.io"),
        ("attach sleeper -c other", "container other is not valid"),
        ("attach shell --detach-keys ctrl-pq", "such as ctrl-p"),
        ("port-forward sleeper 80:70000", "from 1 to 65535"),
        ("cp here there", "exactly one side must be POD:PATH"),
        ("cp absent sleeper:/tmp", "absent: No such file"),
    ],
)
@pytest.mark.sampled
def test_an_error_is_one_line_that_says_what_to_do(cli, line, advice):
    assert advice in cli.error(*line.split())


@pytest.mark.lab
@pytest.mark.parametrize("protocol", ["v1", "v2"])
def test_a_failure_is_not_success_even_over_old_protocols(lab_cli, protocol):
    flags = ["--transport=spdy", f"--protocol={protocol}"]
    assert lab_cli.run("exec", *flags, "sleeper", "--", "false").returncode == 1


@pytest.mark.lab
def test_a_server_without_websocket_over_h2_is_named(lab_cli):
    assert "HTTP/2" in lab_cli.error("exec", "--transport=h2", "sleeper", "--", "true")


@pytest.mark.lab
def test_a_slow_reader_gets_every_byte_from_a_real_cluster(lab_cli):
    """The API server closes its socket early. A ping would then reset it, and lose unread data.

    The sleep sets the reader's pace, so that the download outlasts the client's ping interval.
    """
    command = ["sleeper", "--", "head", "-c", "8000000", "/dev/zero"]
    readers = [lab_cli.start("exec", f"--transport={t}", *command) for t in ("auto", "spdy")]
    for _ in range(80):
        time.sleep(0.1)
        assert all(len(reader.stdout.read(100_000)) == 100_000 for reader in readers)
    assert [reader.wait(30) for reader in readers] == [0, 0]


def test_logs(cli, server):
    log = "/api/v1/namespaces/shop/pods/pair/log?container=first"
    wait_until(lambda: server.request(log).body.endswith(b"3\n"))
    for transport in ("auto", "websocket", "h2"):
        target = ["--transport", transport, "-n", "shop", "pair", "first"]
        assert cli.output("logs", "--tail=2", "--since=1h", *target) == "2\n3\n"


@pytest.mark.lab
@pytest.mark.parametrize("transport", ["auto", "websocket"])
def test_logs_of_a_real_cluster(lab_cli, transport):
    follower = lab_cli.start("logs", "-f", "--timestamps", "--transport", transport, "web")
    assert follower.stdout.readline().endswith(b"Z listening\n")


def test_losing_the_server_is_a_failure_of_every_command(serve, tmp_path):
    server = serve()
    with Cli(server.kubeconfig) as cli:
        clients = [
            cli.start("logs", "-f", "demo"),
            cli.start("logs", "-f", "--transport=websocket", "demo"),
            cli.start("exec", "demo", "--", "sh", "-c", "while echo; do sleep 0.1; done"),
        ]
        for client in clients:
            assert client.stdout.readline()
        server.stop()
        for client in clients:
            assert client.wait(30) == 1
        assert "Connection refused; check that the server is up" in cli.error("logs", "demo")


def test_completion_in_bash(cli):
    script = """
        source <(streamsrv completion bash)
        for line in "streamsrv por" "streamsrv exec --tr" "streamsrv exec pod/sl" \\
                "streamsrv logs -n shop pair -c f" "streamsrv logs -n shop pair s"; do
            read -ra COMP_WORDS <<< "$line"; COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); COMPREPLY=()
            _streamsrv_completion streamsrv; echo "${COMPREPLY[@]}"
        done"""
    env = cli.env | {"PATH": f"{os.path.dirname(cli.argv[0])}:{os.environ['PATH']}"}
    output = subprocess.check_output(["bash", "-c", script], env=env, text=True)
    assert output.splitlines() == ["port-forward", "--transport", "pod/sleeper", "first", "second"]
