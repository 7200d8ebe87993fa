"""System calls that not every build of Python wraps."""

import ctypes
import io
import os
import struct

AT_FDCWD = -100
RESOLVE_NO_MAGICLINKS, RESOLVE_IN_ROOT, RESOLVE_CACHED = 0x02, 0x10, 0x20
_SYS_OPENAT2 = 437
_SPLICE_F_NONBLOCK = 2
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
libc = ctypes.CDLL(None, use_errno=True)


def syscall(*number_and_arguments: int | bytes | None) -> int:
    """Raises `OSError`."""
    arguments = (ctypes.c_long(a) if isinstance(a, int) else a for a in number_and_arguments)
    return _checked(libc.syscall(*arguments))


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def openat2(folder: int, path: str, flags: int, resolve: int) -> int:
    """It needs Linux 5.6, and for `RESOLVE_CACHED` 5.12."""
    how = struct.pack("QQQ", flags | os.O_CLOEXEC, 0, resolve)
    return syscall(_SYS_OPENAT2, folder, os.fsencode(path), how, len(how))


def memory_file() -> io.FileIO:
    """A new file that is in no folder. Unlike one in /run, it may be executed."""
    flags = _MFD_CLOEXEC | _MFD_ALLOW_SEALING
    return io.FileIO(_checked(libc.memfd_create(b"streamsrv", flags)), "r+")


def tee(source: int, sink: int, most: int) -> int:
    """Share data of one pipe with another, leaving it in both. 0 if that cannot be done now."""
    return max(0, int(libc.tee(source, sink, ctypes.c_size_t(most), _SPLICE_F_NONBLOCK)))
