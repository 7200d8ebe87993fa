"""Runs Python code, or with `-` the command, without what only Linux has or what Windows lacks."""

import os
import signal
import socket
import sys
from functools import partial

import trio  # noqa: F401  # it has its own backends for other systems, and needs Linux's here

GONE = {
    os: "memfd_create pidfd_open splice eventfd pipe2 sched_getaffinity uname fork getuid geteuid "
    "getgid chown fchmod killpg setsid fdatasync O_PATH O_TMPFILE O_NONBLOCK O_CLOEXEC O_NOFOLLOW",
    socket: "AF_UNIX TCP_CORK TCP_INFO TCP_KEEPIDLE TCP_USER_TIMEOUT TCP_NOTSENT_LOWAT "
    "TCP_QUICKACK SO_PEERCRED SO_REUSEPORT MSG_MORE MSG_NOSIGNAL",
    signal: "SIGHUP SIGQUIT SIGPIPE SIGWINCH SIGKILL SIGSTOP SIGCONT SIGCHLD pidfd_send_signal",
}
socket.socketpair = partial(socket.socketpair, socket.AF_UNIX)  # Windows has one of its own
for module, names in GONE.items():
    for name in names.split():
        vars(module).pop(name, None)
for name in "fcntl", "termios", "tty", "pty", "pwd", "grp", "resource", "ctypes":
    sys.modules[name] = None
isdir = os.path.isdir
os.path.isdir = lambda path: path != "/dev/fd" and isdir(path)

if (code := sys.argv.pop(1)) == "-":
    from streamsrv.cli import main

    main(prog_name="streamsrv")
exec(code)
