"""The ways in which a script ends. Each adds a program's last lines."""

from .habits import LAUNCHERS, ignore_input, read_input, redirection, some_input
from .program import MANY, numbers

AFTER_THE_SHELL = "while kill -0 $shell 2>/dev/null; do sleep 0.2; done"


def _exit(p):
    code = p.pick(0, 0, 1, 3, 127, 255)
    p.add(f"exit {code}")
    p.exits_with(code)


def plain_exit(p):
    if p.pick(True, False):
        p.add("trap 'echo cleaning up' EXIT", "cleaning up\n")
    _exit(p)


def abrupt_exit(p):
    line, code = p.pick(
        ("kill -KILL $$", 137),
        ("kill -TERM $$", 143),
        ("set -e; false; echo unreachable", 1),
        ("exec sh -c 'exit 42'", 42),
    )
    p.add(line)
    p.exits_with(code)


def work_with_streams_closed(p):
    p.add(f"exec <&- >&- 2>&-; sleep {p.pick(0, 1, 3)}; echo done >result")
    p.expect("file result", "done\n")
    _exit(p)


def late_child(p):
    count, to, pause = p.pick(2, 2, p.bulk), p.pick(1, 2), p.pick(0, 1, 3, 4)
    work = f"{AFTER_THE_SHELL}; sleep {pause}; seq {count} >&{to}"
    p.add(f"shell=$$ {p.pick(*LAUNCHERS)}sh -c '{work}' &", numbers(count), to)
    _exit(p)


def slow_filter(p):
    """As in `tar c folder > >(xz)`."""
    p.add(f"seq 100 > >(sleep {p.pick(0, 3)}; cat)", numbers(100))
    _exit(p)


def child_reads_input(p):
    """The shell hands its stdin to a child, and exits before that reads it."""
    text = some_input(p)
    p.input_on_cue = len(text) < 4096  # so that, short or long, it is not all there at the exit
    work = f"{AFTER_THE_SHELL}; sleep {p.pick(0, 3)}; : >.cue; cat <&3 >input"
    p.add(f"shell=$$; exec 3<&0; ({work}; echo stored) &", "stored\n")
    p.expect("file input", text)
    _exit(p)


def input_after_redirection(p):
    redirection(p)
    read_input(p)
    _exit(p)


def exit_with_input_unread(p):
    ignore_input(p)
    _exit(p)


def child_keeps_terminal(p):
    work = "read _ <.gate; echo unseen; echo lived >result"
    p.add(f"trap '' HUP; ({work}) 2>/dev/null &")
    p.expect("file result", "lived\n")
    _exit(p)


def _logger(p):
    """Writes to the session's output after the client has gone, and notes how that went."""
    count, to = p.pick(3, MANY), p.pick(1, 2)
    write = f"exec >&{to} 2>/dev/null; timeout $PATIENCE seq {count}"
    p.expect("file write-status", "0\n")
    return f"read _ <.gate; sleep {p.pick(1, 3)}; {write}; echo $? >write-status"


def client_leaves_child(p):
    """A server was started with `&`, and the user gives up waiting for kubectl."""
    work = f"{AFTER_THE_SHELL}; sleep 1; : >.cue; {_logger(p)}"
    p.add(f"shell=$$ {p.pick(*LAUNCHERS)}sh -c '{work}' &")
    p.client_leaves()


def client_leaves_command(p):
    if not p.terminal and p.pick(True, False):
        start = f"{p.pick('nohup', 'setsid')} sh -c ': >.up; {_logger(p)}' &"
        p.add(f"mkfifo .up; {start} cat .up")
    if p.pick(True, False):
        p.add("trap 'echo >hung-up; exit' HUP")
        p.expect("file hung-up", "\n")
    p.add("read _ <.gate & : >.cue; wait $!; echo >finished")
    p.outlives_client = True
    p.client_leaves()
    p.hang_up_group()


def client_leaves_nohup(p):
    p.add("read _ <.gate & echo $! >.pid")  # this child's end shows that the hangup has come
    p.add("trap '' HUP; : >.cue; read _ <.gate; sleep 1; echo >finished")
    p.expect("file finished", "\n")
    p.outlives_client = True
    p.client_leaves()
    p.hang_up_group()


def client_leaves_upload(p):
    # Over WebSocket a busy API server can turn the cut into an EOF: see docs/endings.md.
    if p.transport == "websocket":
        return client_leaves_command(p)
    p.input, p.input_ends = b"half\n", False
    p.add("(read line; : >.cue; cat >/dev/null && echo $line >committed); :")
    p.outlives_client = True
    p.client_leaves()
    p.hang_up_group()
