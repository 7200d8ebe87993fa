"""The toolbox: a static busybox that stands in for the programs which an image lacks.

Each container gets a copy of its own, on a file system that is mounted nowhere. So nothing is
written to the container, `..` leads nowhere, and a privileged one can spoil only its own copy.
"""

import logging
import os
import struct
import subprocess
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from streamsrv.common import limits
from streamsrv.common.errors import ConfigError, Unsupported, describe
from streamsrv.server.unix.syscalls import syscall

logger = logging.getLogger(__name__)

OPT_OUT = "streamsrv/toolbox"  # the annotation, with the value "false"
NO_TOOLBOX = "--toolbox: this node has none; it needs serve --toolbox"
_MAX_SIZE = 32 * limits.MiB
_PT_INTERP = 3
_SYS_FSOPEN, _SYS_FSCONFIG, _SYS_FSMOUNT = 430, 431, 432
_CLOEXEC = 1
_SET_FLAG, _SET_STRING, _CREATE, _RECONFIGURE = 0, 1, 6, 7
_NOSUID_NODEV = 0x2 | 0x4


@dataclass(frozen=True)
class Toolbox:
    """The program as it was when it was loaded, and the names that it answers to."""

    program: bytes = field(repr=False)
    names: frozenset[str]

    @classmethod
    def load(cls, path: Path) -> "Toolbox":
        """Raises `ConfigError` unless it is a static busybox. This blocks."""
        try:
            if not path.is_file() or path.stat().st_size > _MAX_SIZE:
                raise ValueError(f"it is not a file of at most {_MAX_SIZE >> 20} MiB")
            program = path.read_bytes()
            _check_static(program)
            names = frozenset(name for name in _ask(path, "--list").split() if "/" not in name)
            if "sh" not in names:
                raise ValueError("it is not a busybox that has sh")
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            raise ConfigError(f"--toolbox {path}: {describe(error)}") from None
        return cls(program, names | {"busybox"})

    def install(self, folder: str | Path) -> None:
        """Fill an empty folder with the program and a link for each name."""
        with open(f"{folder}/busybox", "xb") as file:
            file.write(self.program)
            os.fchmod(file.fileno(), 0o555)
        for name in self.names - {"busybox"}:
            os.symlink("busybox", f"{folder}/{name}")

    def mount(self) -> int:
        """The descriptor of a new read-only file system, which is mounted nowhere. This blocks.

        It is a copy in memory, so nothing on it leads to the host's files, and a privileged
        container that remounts it can spoil only its own. It goes with its last descriptor.
        """
        with ExitStack() as stack, ExitStack() as on_error:
            context = syscall(_SYS_FSOPEN, b"tmpfs", _CLOEXEC)
            stack.callback(os.close, context)
            size, files = len(self.program) + limits.MiB, 2 * len(self.names) + 8
            syscall(_SYS_FSCONFIG, context, _SET_STRING, b"size", b"%d" % size, 0)
            syscall(_SYS_FSCONFIG, context, _SET_STRING, b"nr_inodes", b"%d" % files, 0)
            syscall(_SYS_FSCONFIG, context, _SET_STRING, b"mode", b"555", 0)
            syscall(_SYS_FSCONFIG, context, _CREATE, None, None, 0)
            mount = syscall(_SYS_FSMOUNT, context, _CLOEXEC, _NOSUID_NODEV)
            on_error.callback(os.close, mount)
            self.install(f"/proc/self/fd/{mount}")
            syscall(_SYS_FSCONFIG, context, _SET_FLAG, b"ro", None, 0)
            syscall(_SYS_FSCONFIG, context, _RECONFIGURE, None, None, 0)
            on_error.pop_all()
            return mount


def check_at_start(path: Path) -> None:
    Toolbox.load(path)
    if _ask(path, "sh", "-c", "PATH=/dev/null; command -v cat"):
        logger.warning(
            "the toolbox's shell prefers its own programs to the image's: see docs/exec.md"
        )


def for_pod(
    toolbox: Toolbox | None, annotations: Mapping[str, str], *, asked: bool
) -> Toolbox | None:
    """The toolbox, if the pod may have it. Raises `Unsupported` if not, and it was `asked` for."""
    if toolbox and annotations.get(OPT_OUT, "").lower() != "false":
        return toolbox
    if asked:
        raise Unsupported(f'--toolbox: the pod has {OPT_OUT}: "false"' if toolbox else NO_TOOLBOX)
    return None


def _ask(path: Path, *arguments: str) -> str:
    argv, null = ["busybox", *arguments], subprocess.DEVNULL
    done = subprocess.run(
        argv, executable=path.absolute(), stdin=null, capture_output=True, env={}, timeout=10
    )
    return done.stdout.decode(errors="replace")


def _check_static(program: bytes) -> None:
    """A dynamic one would need the container's loader and libraries. See elf(5)."""
    with suppress(struct.error, OverflowError):
        if program.startswith(b"\x7fELF"):
            order = "<" if program[5:6] == b"\x01" else ">"
            layout = "32xQ14xHH" if program[4:5] == b"\x02" else "28xI10xHH"
            table, size, count = struct.unpack_from(order + layout, program)
            kinds = (
                struct.unpack_from(order + "I", program, table + n * size) for n in range(count)
            )
            if count and (_PT_INTERP,) not in kinds:
                return
    raise ValueError("it is not a static executable")
