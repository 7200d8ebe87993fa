"""Reaching into a gVisor sandbox, whose processes and files the host's kernel does not know.

`runsc` can signal one process but no process group, and cannot read a file. So `runsc exec` runs a
program of ours that does, which it is given as a descriptor. The image needs nothing for that.

The other ways are worse: `runsc kill` would not signal a pipeline at once, `runsc trace procfs` can
by its source crash the sandbox, and the image may have no `kill`.
"""

import errno
import fcntl
import os
import secrets
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from streamsrv.server.runtime.toolbox import Toolbox
from streamsrv.server.unix.children import ProcessStat, process_ids, process_stat, process_words
from streamsrv.server.unix.syscalls import AT_FDCWD, memory_file
from .syscallprogram import Call, open_program

TOOLBOX_FOLDER = "/dev/.streamsrv-toolbox"
RUNSC_ENV = {"GOMAXPROCS": "1"}  # runsc does one thing at a time, and starts sooner so
_TIMEOUT = 10
_FIRST_FD = 3  # what a program's first `openat` returns


class Sandbox(msgspec.Struct, frozen=True):
    """One container's way into its sandbox. It holds no resources.

    Its methods block for some tens of milliseconds, and raise `OSError`. For files it has the
    methods of `RootFs`.
    """

    runsc: Sequence[str]  # the program, and its flags up to the subcommand
    id: str  # of the sandbox's first container, whose PID namespace holds all processes
    container_id: str

    def check(self) -> None:
        """Find out whether this version of runsc can run our programs."""
        self._call(self.id, [])

    def signal_group(self, group: int, signals: Iterable[int]) -> bool:
        """`group` is the pid that `runsc exec` gave for its leader. False if the group is empty."""
        assert group > 1  # to `kill`, -1 means every process
        try:
            self._call(self.id, [("kill", -group, number) for number in signals], ["CAP_KILL"])
        except ProcessLookupError:
            return False
        return True

    def check_folder(self, path: str) -> None:
        opening = "openat", AT_FDCWD, os.fsencode(path), os.O_PATH | os.O_DIRECTORY
        self._call(self.container_id, [opening], ["CAP_DAC_READ_SEARCH"])

    def read(self, path: str, most: int) -> bytes:
        """A text file, as the container sees it now. The host has only the image's version."""
        opening = "openat", AT_FDCWD, os.fsencode(path), os.O_RDONLY | os.O_NONBLOCK
        with memory_file() as copy:
            copy.truncate(most + 1)
            fcntl.fcntl(copy, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)
            copying = "sendfile", 1, _FIRST_FD, 0, most + 1
            self._call(self.container_id, [opening, copying], stdout=copy.fileno())
            text = os.pread(copy.fileno(), most + 1, 0).rstrip(b"\0")
        if len(text) > most:
            raise OSError(errno.EFBIG, f"it is over {most >> 20} MiB")
        return text

    def install(self, toolbox: Toolbox) -> None:
        """Fill `TOOLBOX_FOLDER`, unless it exists. gVisor takes no descriptor of a folder."""
        folder = TOOLBOX_FOLDER.encode()
        with suppress(FileNotFoundError):
            return self._call(self.container_id, [("faccessat", AT_FDCWD, folder, os.F_OK)])
        new = b"%s-%s" % (folder, secrets.token_hex(8).encode())
        calls: list[Call] = [
            ("mkdirat", AT_FDCWD, new, 0o755),
            ("openat", AT_FDCWD, new + b"/busybox", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o555),
            ("write", _FIRST_FD, toolbox.program, len(toolbox.program)),
            ("close", _FIRST_FD),
        ]
        for name in toolbox.names - {"busybox"}:
            calls.append(("symlinkat", b"busybox", AT_FDCWD, b"%s/%s" % (new, name.encode())))
        try:
            self._call(self.container_id, [*calls, ("renameat", AT_FDCWD, new, AT_FDCWD, folder)])
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:  # which means that another process was sooner
                raise

    def _call(
        self,
        container_id: str,
        calls: Sequence[Call],
        capabilities: Sequence[str] = (),
        stdout: int = subprocess.DEVNULL,
    ) -> None:
        """Make the calls in that container, as its root with only these capabilities."""
        process = {"args": ["streamsrv"], "cwd": "/", "env": ["HOME=/"], "user": {"uid": 0}}
        granted = dict.fromkeys(("bounding", "effective", "permitted"), capabilities)
        with open_program(calls) as program:
            flags = "--process=/dev/stdin", f"--exec-fd={program.fileno()}"
            try:
                done = subprocess.run(
                    [*self.runsc, "exec", *flags, "--", container_id],
                    input=msgspec.json.encode(process | {"capabilities": granted}),
                    stdout=stdout,
                    stderr=subprocess.PIPE,
                    pass_fds=[program.fileno()],
                    env=RUNSC_ENV,
                    start_new_session=True,
                    timeout=_TIMEOUT,
                )
            except subprocess.TimeoutExpired:
                why = f"the sandbox did not answer within {_TIMEOUT} s"
                raise OSError(errno.ETIMEDOUT, why) from None
        if done.returncode and done.stderr:
            raise OSError(errno.EIO, runsc_error(done.stderr))
        if done.returncode:
            raise OSError(done.returncode, os.strerror(done.returncode))


def runsc_error(stderr: bytes) -> str:
    """The first line of it. A long one quotes the command, and has the cause at its end."""
    return stderr.decode(errors="replace").strip().partition("\n")[0][-1000:]


def find_waiter(container_id: str, sandbox: ProcessStat) -> tuple[ProcessStat, list[str]] | None:
    """The `runsc ... wait ID` that containerd's shim keeps while a container runs, and its words.

    Any tenant can give a process that command line. So it must be a child of the same program as
    the sandbox's own process is, and be in its parent's mount namespace, as no sandbox is.
    """
    for pid in process_ids():
        if (argv := process_words(pid, "cmdline"))[-2:] == ["wait", container_id]:
            with suppress(FileNotFoundError, ProcessLookupError):
                if (stat := process_stat(pid)) and _is_run_by_shim(stat, sandbox.parent):
                    return stat, argv[:-2]
    return None


def _is_run_by_shim(process: ProcessStat, shim: int) -> bool:
    own, parent = Path(f"/proc/{process.pid}"), Path(f"/proc/{process.parent}")
    if not Path(f"/proc/{shim}/exe").readlink().name.startswith("containerd-shim"):
        return False
    is_shims_child = (parent / "exe").samefile(f"/proc/{shim}/exe")
    return is_shims_child and (own / "ns/mnt").samefile(f"/proc/{shim}/ns/mnt")
