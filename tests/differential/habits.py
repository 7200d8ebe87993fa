"""What real scripts do on their way. Each habit adds lines to a program.

No two processes write to one stream at the same time, so the order of output is certain.
A process that reads a line from the FIFO `.gate` waits there until the client has gone.
"""

from tests.support.tools import RUNTIME
from .program import MANY, numbers

LAUNCHERS = ["", "nohup ", "setsid "]


def echo(p):
    word, to = p.name("word"), p.pick(1, 2)
    command, end = p.pick(("echo", "\n"), ("printf", ""))
    p.add(f"{command} {word} >&{to}", word + end, to)


def bulk_output(p):
    count, to = p.pick(1_000, p.bulk), p.pick(1, 2)
    p.add(f"seq {count} >&{to}", numbers(count), to)


def pipeline(p):
    line, prints = p.pick(
        ("seq 500 | gzip | gunzip | tail -n 1", "500\n"),
        ("yes | head -n 2", "y\ny\n"),
        ("{ (yes; echo $? >&3) | true; } 3>&1", "141\n"),  # SIGPIPE has its default action
        ('seq 3 | while read n; do echo "n=$n"; done', "n=1\nn=2\nn=3\n"),
    )
    p.add(line, prints)


def awaited_child(p):
    word, code = p.name("child"), p.pick(0, 7)
    p.add(f"(echo {word}; exit {code}) & wait $!; echo $?", f"{word}\n{code}\n")


def fifo(p):
    name = p.name(".fifo")
    p.add(f"mkfifo {name}; seq 20 >{name} & cat {name}; wait $!", numbers(20))


def file_output(p):
    name = p.name("copy")
    p.add(f"seq 5 | tee {name}", numbers(5))
    p.expect(f"file {name}", numbers(5))


def output_by_path(p):
    to, path = p.pick((1, "/dev/stdout"), (2, "/dev/stderr"), (1, "/proc/$$/fd/1"))
    if p.targets[to] in ("stdout", "stderr"):
        p.add(f"echo by path >{path}", "by path\n", to)


def trapped_signal(p):
    name = p.pick("HUP", "INT", "QUIT", "TERM", "USR1")  # a shell cannot trap one that is ignored
    p.add(f"trap 'echo got {name}' {name}; kill -{name} $$; trap - {name}", f"got {name}\n")


def terminal_test(p):
    without = "1 xterm\n" if RUNTIME == "crio" else "1\n"  # CRI-O sets it in every container
    p.add("[ -t 0 ]; echo $? $TERM", "0 xterm\n" if p.terminal else without)


def redirection(p):
    """Gives up a stream for good, which closes it early."""
    log, fd = p.name("log"), p.pick(1, 2)
    words, targets = p.pick(
        (f"{fd}>/dev/null", {fd: None}),
        (f"{fd}>{log}", {fd: f"file {log}"}),
        (f">{log} 2>&1", {1: f"file {log}", 2: f"file {log}"}),
        ("2>&1", {2: p.targets[1]}),
        (">&2", {1: p.targets[2]}),
    )
    p.targets |= targets
    p.add(f"exec {words}", to=min(targets))


def daemon(p):
    """Has let go of the streams, and does its work once the client has gone."""
    name, launcher = p.name("daemon"), p.pick(*LAUNCHERS)
    work, parts = f": >.{name}; read _ <.gate; echo worked >{name}", {f"file {name}"}
    p.expect(f"file {name}", "worked\n")
    if p.pick(True, False):
        sleep = f"sleep {100_000 + len(p.lines)}"
        work += f"; exec {sleep} 9>&-"
        p.truth[f"process {sleep}"] = True
        parts.add(f"process {sleep}")
    start = f"{launcher}sh -c '{work}' </dev/null >/dev/null 2>&1 &"
    p.add(f"mkfifo .{name}; {p.pick(start, f'({start});')} cat .{name}")
    if not launcher:
        p.of_the_group |= parts


def some_input(p):
    text = numbers(p.pick(0, 3, 3, MANY))
    p.input = text.encode()
    p.input_on_cue = len(text) < 4096 and p.pick(True, False)
    p.reads_after_closing = not p.has_both_streams
    return text


def read_input(p):
    if p.terminal:
        p.input, p.input_on_cue = b"typed\r", True
        p.expect("stdout", "typed\n")  # the terminal's echo
        p.add(': >.cue; read line; echo "read $line"', "read typed\n")
        return
    text = some_input(p)
    p.expect("file input", text)
    if p.has_both_streams and text.count("\n") <= p.bulk and p.pick(True, False):
        p.add(": >.cue; tee input", text)
    else:
        p.add(": >.cue; cat >input")


def read_absent_input(p):
    if not p.terminal and RUNTIME == "crio":  # whose absent input is an empty pipe
        p.add("wc -c", "0\n")
    elif not p.terminal:
        p.add("wc -c; [ -p /dev/stdin ] || echo no pipe", "0\nno pipe\n")


def ignore_input(p):
    if p.terminal:
        return
    # Over WebSocket the API server may reset a client that is still sending, on any node.
    count = p.pick(3, MANY) if p.transport == "spdy" else 3
    p.input = numbers(count).encode()
    p.input_ends = count == MANY or p.pick(True, False)
    p.leaves_input_unread = count == MANY
    if p.has_both_streams:
        p.add(*p.pick(("head -n 1", "1\n"), ("exec <&-", ""), (":", "")))


HABITS = [
    echo,
    bulk_output,
    pipeline,
    awaited_child,
    fifo,
    file_output,
    output_by_path,
    trapped_signal,
    terminal_test,
    redirection,
    daemon,
]
INPUT_HABITS = [read_input, read_input, read_absent_input, ignore_input]  # one at most
