"""kubectl exec and cp: every byte, and the true exit code."""

import hashlib
import random
import time

import pytest

from tests.support.tools import RUNTIME
from . import host
from .targets import EVERY, EVERY_KUBECTL, GVISOR, ONCE, OWN_PROCESSES, on, scaled

MiB = 2**20


def noise(size):
    return random.Random(size).randbytes(size)


@on(EVERY, EVERY_KUBECTL, always=("runsc", "spdy"))
def test_streams_stay_apart_and_the_exit_code_is_true(target):
    done = target.run("sh", "-c", "cat; echo err >&2; exit 3", input=b"in\0\xff")
    assert (done.returncode, done.stdout) == (3, b"in\0\xff")
    assert done.stderr == b"err\ncommand terminated with exit code 3\n"


@on(EVERY)
def test_death_by_signal(target):
    assert target.run("sh", "-c", "kill -9 $$").returncode == 137


@on(EVERY)
@pytest.mark.sampled
def test_a_missing_program_is_named(target):
    done = target.run("no-such-program")
    code = 255 if (target.kind, RUNTIME) == ("stream", "crio") else 1  # runc's, as on a stock node
    assert (done.returncode, done.stdout) == (code, b"")
    assert b"no-such-program" in done.stderr


@on(EVERY, ONCE)
def test_arguments_arrive_as_given(target):
    words = ["", "a b", "a+b", "%41&c=d", "$HOME;'\"", "é€\n", "--help"]
    assert target.run("printf", "[%s]", *words).stdout.decode() == f"[{']['.join(words)}]"


@on(EVERY, ONCE)
def test_stdin_that_was_not_asked_for_is_empty(target):
    assert target.kubectl.sh("cat; echo done") == "done\n"


@on(OWN_PROCESSES, always=("gvisor", "websocket"))
@pytest.mark.sampled
def test_bulk_data_flows_both_ways_at_once(target):
    data = noise(8 * MiB)
    done = target.run("cat", input=data)
    assert (done.returncode, done.stdout == data) == (0, True)


@on(EVERY)
def test_a_command_may_ignore_its_input(target):
    # containerd can deadlock on more unread input than its pipes hold.
    size = 8 * MiB if target.kind in OWN_PROCESSES else 1024
    done = target.run("sh", "-c", "echo bye; exit 4", input=bytes(size))
    assert (done.returncode, done.stdout) == (4, b"bye\n")


@on(EVERY, EVERY_KUBECTL)
@pytest.mark.sampled
def test_cp_there_and_back(target, tmp_path):
    files = {"big": noise(MiB), "empty": b"", "sub/näme with spaces": b"text\r\n"}
    (tmp_path / "there/sub").mkdir(parents=True)
    for name, data in files.items():
        (tmp_path / "there" / name).write_bytes(data)
    remote = f"sleeper:{target.scratch()}/copy"
    target.kubectl.output("cp", tmp_path / "there", remote)
    target.kubectl.output("cp", remote, tmp_path / "back")
    assert {name: (tmp_path / "back" / name).read_bytes() for name in files} == files


# An API server's WebSocket route closes once it has written all, and kubectl's next ping then
# resets the connection, with the end of the output unread.
@on(OWN_PROCESSES, without=[("under-kubelet", "websocket"), ("node", "websocket")])
@pytest.mark.sampled
def test_a_slow_reader_gets_every_byte(target):
    process = target.start(f"head -c {8 * MiB} /dev/zero")
    size = 0
    while piece := host.read(process.stdout, 65536):
        size += len(piece)
        time.sleep(scaled(0.025, 0.1))
    assert (size, process.wait()) == (8 * MiB, 0)


@on(OWN_PROCESSES)
@pytest.mark.sampled
def test_stdin_flows_after_the_command_closes_stdout(target):
    data, path = noise(scaled(5, 20) * 10**6), f"{target.scratch()}/file"
    assert target.run("dd", f"of={path}", input=data).returncode == 0
    assert target.kubectl.sh(f"md5sum < {path}").split()[0] == hashlib.md5(data).hexdigest()


@on(EVERY)
def test_a_character_split_between_writes_is_unchanged(target):
    process = target.start(r"printf '\342\202'; read x; printf '\254'", stdin=True)
    assert host.read(process.stdout, 2) == "€".encode()[:2]
    assert process.communicate(b"\n")[0] == "€".encode()[2:]


@on(OWN_PROCESSES, ONCE)
def test_a_command_has_default_signals_and_three_descriptors(target):
    if target.kind not in GVISOR:  # whose /proc does not show them
        status = target.run("grep", "-E", "Sig(Blk|Ign)", "/proc/self/status").stdout
        assert host.signal_masks(status.decode()) == [0, 0]
    assert target.kubectl.sh("ls /proc/$$/fd; true").split() == ["0", "1", "2"]
