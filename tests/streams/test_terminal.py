"""kubectl exec -it, from a real terminal."""

import termios

import pytest

from tests.support.waiting import wait_until
from .rounds import EXECS
from .targets import DIRECT, EVERY, EVERY_KUBECTL, GVISOR, ONCE, OWN_PROCESSES, on, scaled

SIZED_AT_START = OWN_PROCESSES - {"crun"}  # crun sets the size while the command is starting


def run(target, *command, **size):
    return target.kubectl.on_terminal("exec", "-it", "sleeper", "--", *command, **size)


def is_raw(terminal):
    return not termios.tcgetattr(terminal.master)[3] & (termios.ICANON | termios.ISIG)


@on(EVERY, EVERY_KUBECTL)
@pytest.mark.sampled
def test_an_interactive_shell(target):
    terminal, job = run(target, "env", "PS1=ready>", "sh"), target.sleep()
    terminal.expect(b"ready>")
    assert is_raw(terminal)

    own = b"stdout" if target.kind in GVISOR else b"tty"  # gVisor's exec has no /dev/tty
    terminal.type(b"echo $((6 * 7)) > /dev/%s; echo $((6 * 8)) >&2\r" % own)
    terminal.expect(b"42\r\n48\r\nready>")

    terminal.type(f"{job}\r".encode())
    job.wait_started()
    terminal.type(b"\x03")
    job.wait_ended()
    terminal.expect(b"ready>")

    terminal.type(b"exit 7\r")
    assert terminal.finish() == 7
    assert not is_raw(terminal)


@on(EVERY, EVERY_KUBECTL, always=("gvisor", "websocket"))
def test_resizing_signals_the_command(target):
    script = "trap 'stty size' WINCH; echo ready; while :; do sleep 0.1; done"
    terminal = run(target, "sh", "-c", script)
    terminal.expect(b"ready")
    for rows, columns in [(50, 200), (10, 30)]:
        terminal.resize(rows, columns)
        terminal.expect(b"%d %d\r\n" % (rows, columns))
    terminal.type(b"\x03")
    assert terminal.finish() == 130


@on(SIZED_AT_START)
@pytest.mark.sampled
def test_the_first_size_is_there_from_the_start(target):
    for _ in range(scaled(3, 100)):
        with run(target, "stty", "size", rows=40, columns=132) as terminal:
            assert (terminal.finish(), terminal.screen) == (0, b"40 132\r\n")


@on(EVERY)
@pytest.mark.sampled
def test_the_output_of_a_brief_command_is_never_lost(target):
    for _ in range(scaled(3, 500)):
        with run(target, "echo", "hi") as terminal:
            assert (terminal.finish(), terminal.screen) == (0, b"hi\r\n")


@on(DIRECT, ONCE)
@pytest.mark.sampled
@pytest.mark.full_size
def test_neither_the_first_size_nor_brief_output_loses_its_race(target):
    """The two tests above, hundreds of times. `stty size` is as brief a command as `echo`."""
    sized = target.kind in SIZED_AT_START
    command, output = (["stty", "size"], b"40 132\r\n") if sized else (["echo", "hi"], b"hi\r\n")
    for number in range(scaled(30, 2500)):
        for exec_ in EXECS:
            assert exec_(target, *command, tty=True) == (0, output, b""), (number, exec_.__name__)


@on(OWN_PROCESSES, ONCE)
@pytest.mark.sampled
def test_long_output_is_whole(target):
    terminal = run(target, "seq", "50000")
    assert terminal.finish() == 0
    assert terminal.screen.split() == [b"%d" % number for number in range(1, 50001)]


@on(EVERY, ONCE)
def test_control_d_ends_input(target):
    terminal = run(target, "sh", "-c", "echo ready; wc -l")
    terminal.expect(b"ready")
    wait_until(lambda: is_raw(terminal))
    terminal.type(b"one\rtwo\r\x04")
    terminal.expect(b"2\r\n")
    assert terminal.finish() == 0


@on(EVERY, ONCE)
def test_a_missing_program_is_named(target):
    terminal = run(target, "no-such-program")
    assert terminal.finish() != 0
    assert b"no-such-program" in terminal.screen
