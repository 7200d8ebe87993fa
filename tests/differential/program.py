"""A shell program, built line by line together with the outcome that it must have.

An outcome maps the name of each part to its value: `stdout`, `stderr`, `exit`, `file NAME` for
each file that was written, and `process COMMAND` for each process that lives on.
"""

import random

MANY = 100_000  # lines of `seq`: more than all the pipes on the way hold


class Program:
    def __init__(self, seed, transport, in_gvisor):
        self.in_gvisor = in_gvisor
        self.seed = seed
        self.transport = transport
        self.random = random.Random(seed)
        # On any node, the API server can drop the end of long output for a slow WebSocket client.
        self.bulk = MANY if transport == "spdy" else 3_000
        self.lines = []
        self.habits = []
        self.truth = {"stdout": b"", "stderr": b"", "exit": 0}

        # What the client does. The program gives it a cue by creating the file `.cue`.
        self.terminal = False
        self.input = None  # None stands for a kubectl without -i
        self.input_on_cue = False
        self.input_ends = True
        self.leaves_on_cue = False

        # What the program does.
        self.targets = {1: "stdout", 2: "stderr"}  # the part that each descriptor now leads to
        self.reads_after_closing = False  # it reads stdin with stdout or stderr closed
        self.leaves_input_unread = False
        self.outlives_client = False  # the command itself still runs when the client leaves
        self.of_the_group = set()  # parts that are missing if the process group gets SIGHUP

    def use_terminal(self):
        self.terminal = True
        self.input = b""
        self.input_ends = False
        self.targets[2] = "stdout"

    def name(self, kind):
        """A word that no other line has."""
        return f"{kind}{len(self.lines)}"

    def pick(self, *choices):
        return self.random.choice(choices)

    def add(self, line, prints="", to=1):
        self.lines.append(line)
        self.expect(self.targets[to], prints)

    def expect(self, part, text):
        """Note that `text` is appended to a stream or file. A part of None discards it."""
        if part == "stdout" and self.terminal:
            text = text.replace("\n", "\r\n")
        if part:
            self.truth[part] = self.truth.get(part, b"") + text.encode()

    @property
    def has_both_streams(self):
        return set(self.targets.values()) == {"stdout", "stderr"}

    @property
    def cuts_input(self):
        return self.leaves_on_cue and not (self.input_ends or self.terminal)

    def exits_with(self, code):
        # Linux does that when a terminal's first process ends, and the lab's gVisor does not.
        if self.terminal and not self.in_gvisor:
            self.hang_up_group()
        self.truth["exit"] = code
        if code:
            self.expect("stderr", f"command terminated with exit code {code}\n")

    def client_leaves(self):
        self.leaves_on_cue = True
        self.truth["exit"] = "left"

    def hang_up_group(self):
        for part in self.of_the_group:
            del self.truth[part]

    def __str__(self):
        client = [self.transport, "terminal" if self.terminal else "no terminal"]
        client.append("no stdin" if self.input is None else f"{len(self.input)} bytes of input")
        client += ["sent on cue"] * self.input_on_cue + ["leaves on cue"] * self.leaves_on_cue
        return "\n    ".join([f"seed {self.seed} ({', '.join(client)})", *self.lines])


def numbers(count):
    """What `seq` prints."""
    return "".join(f"{number}\n" for number in range(1, count + 1))
