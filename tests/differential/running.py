"""Running one program with kubectl, and looking from the host at what it left."""

import os
import select
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile, mkdtemp

from tests.streams.host import TIMEOUT

# Each process inherits descriptor 9, and one that means to live on closes it. So the FIFO's EOF
# says that nothing more will happen.
PRELUDE = "cd {folder}; exec 9>.busy; echo $$ >.pid; export PATIENCE={patience}"
TOO_BUSY = b"no worker answered within"  # a refusal, before the program has started


def run(program, kubectl, pod, patience):
    """The program's outcome.

    `patience` is how many seconds to wait for what a stock node may never do: to end a command
    whose client left, to take output that nobody reads, or to end a session with unread input.
    """
    for _ in range(3):
        with Run(program, pod, patience) as run:
            run.start(kubectl)
            outcome = run.play_client() | run.leftovers()
        if TOO_BUSY not in outcome["stderr"]:
            break
    return outcome


def _comes_true(condition, timeout=TIMEOUT):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


class Run(ExitStack):
    def __init__(self, program, pod, patience):
        super().__init__()
        self.program, self.pod, self.patience = program, pod, patience
        self.folder = Path(mkdtemp(dir=pod.folder))
        self.inside = f"/work/{self.folder.name}"
        self.gate = self._fifo(".gate", os.O_RDWR)
        self.busy = self._fifo(".busy", os.O_RDONLY | os.O_NONBLOCK)
        self.streams = {name: self._temporary_file() for name in ("stdout", "stderr")}

    def _temporary_file(self):
        return self.enter_context(TemporaryFile())

    def _fifo(self, name, mode):
        os.mkfifo(self.folder / name)
        fd = os.open(self.folder / name, mode)
        self.callback(os.close, fd)
        return fd

    def start(self, kubectl):
        p = self.program
        flags = ["-i"] * (p.input is not None) + ["-t"] * p.terminal
        script = "\n".join([PRELUDE.format(folder=self.inside, patience=self.patience), *p.lines])
        argv = [*kubectl.argv, "exec", *flags, self.pod.name, "--", "sh", "-c", script]
        self.client = subprocess.Popen(argv, env=kubectl.env, stdin=self._stdin(), **self.streams)
        self.callback(self._stop_client)

    def _stdin(self):
        p = self.program
        if p.input_ends and not p.input_on_cue:
            file = self._temporary_file()
            file.write(p.input or b"")
            file.seek(0)
            return file
        ours, theirs = os.openpty() if p.terminal else reversed(os.pipe())
        self.callback(os.close, theirs)
        self.keyboard = self.enter_context(os.fdopen(ours, "wb", buffering=0))
        if not p.input_on_cue:
            self._send_input()
        return theirs

    def _send_input(self):
        self.keyboard.write(self.program.input)
        if self.program.input_ends:
            self.keyboard.close()

    def _stop_client(self):
        self.client.kill()
        self.client.wait()

    def _client_ended(self):
        return self.client.poll() is not None

    def _cued(self):
        return (self.folder / ".cue").exists()

    def _has_all_output(self):
        sizes = {name: os.fstat(file.fileno()).st_size for name, file in self.streams.items()}
        return all(size >= len(self.program.truth[name]) for name, size in sizes.items())

    def _command_ended(self):
        file = self.folder / ".pid"
        pid = file.exists() and file.read_text().strip()
        return pid and not self.pod.runs(int(pid))

    def play_client(self):
        code = self._leave() if self.program.leaves_on_cue else self._stay()
        self._stop_client()
        outcome = {"exit": code}
        for name, file in self.streams.items():
            file.seek(0)
            outcome[name] = file.read()
        return outcome

    def _stay(self):
        if self.program.input_on_cue:
            _comes_true(lambda: self._client_ended() or self._cued())
            self._send_input()
        timeout = TIMEOUT
        if self.program.leaves_input_unread:
            _comes_true(lambda: self._client_ended() or self._command_ended())
            timeout = self.patience
        return self.client.returncode if _comes_true(self._client_ended, timeout) else "never"

    def _leave(self):
        _comes_true(lambda: self._client_ended() or (self._cued() and self._has_all_output()))
        if self._client_ended():
            return self.client.returncode
        self._stop_client()
        _comes_true(self._command_ended, self.patience)
        return "left"

    def leftovers(self):
        os.write(self.gate, b"\n" * len(self.program.lines) * 2)
        if (self.folder / ".pid").exists():
            poll = select.poll()
            poll.register(self.busy, select.POLLHUP)
            timeout = self.patience if self.program.cuts_input else TIMEOUT
            if poll.poll(timeout * 1000):  # some may yet be on their way out, or into `sleep`
                _comes_true(lambda: all(c.startswith("sleep ") for c in self._processes().values()))
        processes = self._processes()
        outcome = {f"file {file.name}": file.read_bytes() for file in self.folder.glob("[!.]*")}
        for pid, command in processes.items():
            outcome[f"process {command}"] = True
            self.pod.kill(pid)
        return outcome

    def _processes(self):
        """The command of each process that works in the program's folder, by pid."""
        processes = self.pod.processes()
        return {pid: " ".join(argv).strip() for pid, cwd, argv in processes if cwd == self.inside}
