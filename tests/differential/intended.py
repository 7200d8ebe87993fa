"""The only ways in which streamsrv may differ from a stock node. docs/kubelet.md prints them.

None of them excuses streamsrv, which must always give a program's true outcome. Each says how a
stock node may depart from that in one part, given the program and the stock node's outcome.
"""

from collections.abc import Callable
from typing import NamedTuple

from tests.support.tools import RUNTIME

KILLED_BY_SIGPIPE, TIMED_OUT = b"141\n", b"143\n"


class Difference(NamedTuple):
    name: str
    statement: str
    explains: Callable


def _is_cut_short(p, stock, part):
    return part in stock and part in p.truth and p.truth[part].startswith(stock[part])


def _hangup(p, stock, part):
    return p.outlives_client and part in {"file hung-up", "file finished", *p.of_the_group}


def _orphaned_output(p, stock, part):
    return part == "file write-status" and stock.get(part) in (KILLED_BY_SIGPIPE, TIMED_OUT)


def _cut_input(p, stock, part):
    waits_for_ever = part.startswith(("process cat", "process sh -c"))
    return p.cuts_input and (part == "file committed" or waits_for_ever)


def _input_after_closing(p, stock, part):
    return p.reads_after_closing and part == "file input" and _is_cut_short(p, stock, part)


def _unread_input(p, stock, part):
    if p.leaves_input_unread and b"broken pipe" in stock.get("stderr", b""):  # CRI-O's
        return part in ("exit", "stderr")
    if not (p.leaves_input_unread and stock["exit"] == "never"):
        return False
    return part == "exit" or (part in ("stdout", "stderr") and _is_cut_short(p, stock, part))


def _end_of_terminal(p, stock, part):
    return RUNTIME == "crio" and p.terminal and part == "stdout" and _is_cut_short(p, stock, part)


INTENDED = [
    Difference(
        "Hangup",
        "If the client leaves while its command runs, the command's process group gets SIGHUP, "
        "where containerd kills the command alone or lets it run on; use `nohup` or `setsid` "
        "for what must survive.",
        _hangup,
    ),
    Difference(
        "Output with no client",
        "A process that outlives its client can go on writing to the session's stdout and stderr, "
        "where under containerd it gets SIGPIPE or blocks.",
        _orphaned_output,
    ),
    Difference(
        "Cut input",
        "An upload that is cut does not end in EOF, so `cat > f.new && mv f.new f` does not "
        "commit a part of it, nor wait for ever for the rest.",
        _cut_input,
    ),
    Difference(
        "Input after a redirection",
        "A command that closes or redirects its stdout or stderr still gets all of its input, "
        "where containerd ends the input there.",
        _input_after_closing,
    ),
    Difference(
        "Unread input",
        "A command that exits with much of its input unread ends its session, where under "
        "containerd kubectl can hang, and CRI-O fails with a broken pipe.",
        _unread_input,
    ),
    Difference(
        "Last output on a terminal",
        "All of it arrives, where CRI-O can drop what a command writes just before it exits.",
        _end_of_terminal,
    ),
]
