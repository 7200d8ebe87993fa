import signal
import termios

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamsrv.cli.interactive import DetachKeys
from .support import Cli


def is_raw(terminal):
    return not termios.tcgetattr(terminal.master)[3] & (termios.ICANON | termios.ECHO)


def test_size_resize_keys_and_exit_code(each_cli):
    # The first size may arrive before the traps are set or after: either way it is printed.
    script = """trap 'exit 9' INT; trap 'stty size' WINCH; stty size
        while true; do sleep 0.05; done"""
    terminal = each_cli.on_terminal(
        "exec", "-it", "sleeper", "--", "sh", "-c", script, rows=40, columns=132
    )
    terminal.expect(b"40 132")
    assert is_raw(terminal)
    terminal.resize(50, 100)
    terminal.expect(b"50 100")
    terminal.type(b"\x03")
    assert terminal.finish() == 9
    assert not is_raw(terminal)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_the_terminal_is_restored_after_a_signal(cli, ending):
    terminal = cli.on_terminal("exec", "-it", "sleeper", "--", "sh", "-c", "echo ready; cat")
    terminal.expect(b"ready")
    assert is_raw(terminal)
    terminal.send_signal(ending)
    assert terminal.finish() == -ending
    assert not is_raw(terminal)


def test_the_terminal_is_restored_after_a_lost_link(fake_cluster):
    fake_cluster.script(stdout="ready", drop=True)
    with Cli(fake_cluster.kubeconfig) as cli:
        terminal = cli.on_terminal("exec", "-it", "demo", "--", "sh")
        assert terminal.finish() == 1
        assert terminal.screen.endswith(b"without a status\r\n")
        assert not is_raw(terminal)


def test_detaching_leaves_the_container_running(each_cli):
    for flags, line, answer, keys in (
        ([], b"kept=6; echo $((kept * 7))\r", b"42", b"\x10\x11"),
        (["--detach-keys=ctrl-a,d"], b"echo $((kept * 111))\r", b"666", b"\x01d"),
    ):
        terminal = each_cli.on_terminal("attach", "-it", "shell", *flags)
        terminal.expect(b"try pressing enter")
        terminal.type(line)
        terminal.expect(answer)
        terminal.type(keys)
        assert terminal.finish() == 0
        assert not is_raw(terminal)


@given(st.lists(st.text("abc", min_size=1).map(str.encode)), st.sampled_from([b"ab", b"aab", b"c"]))
def test_detach_keys_are_found_however_the_input_is_split(reads, sequence):
    keys, passed = DetachKeys(sequence), b""
    for data in [*reads, b""]:
        passed += keys.filter(data)
        if keys.pressed:
            break
    before, found, _ = b"".join(reads).partition(sequence)
    assert (passed, keys.pressed) == (before, bool(found))
