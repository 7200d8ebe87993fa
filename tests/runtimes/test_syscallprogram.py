"""The programs that are made for gVisor, run by this machine's own kernel."""

import errno
import os
import subprocess

from streamsrv.server.runtime.oci.syscallprogram import build_program
from streamsrv.server.unix.syscalls import AT_FDCWD


def run(folder, *calls):
    (program := folder / "program").write_bytes(build_program(calls))
    program.chmod(0o755)
    return subprocess.run([program], cwd=folder, capture_output=True)


def test_every_call_is_made_until_one_fails_with_its_errno(tmp_path):
    done = run(
        tmp_path,
        ("mkdirat", AT_FDCWD, b"new", 0o755),
        ("openat", AT_FDCWD, b"new/file", os.O_WRONLY | os.O_CREAT, 0o644),
        ("write", 3, b"a\0b", 3),
        ("close", 3),
        ("symlinkat", b"file", AT_FDCWD, b"new/link"),
        ("renameat", AT_FDCWD, b"new", AT_FDCWD, b"folder"),
        ("openat", AT_FDCWD, b"folder/link", os.O_RDONLY),
        ("sendfile", 1, 3, 0, 100),
        ("kill", os.getpid(), 0),
        ("faccessat", AT_FDCWD, b"new", os.F_OK),
        ("write", 1, b"never", 5),
    )
    assert (done.returncode, done.stdout) == (errno.ENOENT, b"a\0b")
    assert run(tmp_path).returncode == 0
    assert run(tmp_path, ("shutdown", 1, 1)).returncode == errno.ENOTSOCK
