"""A container's /etc/passwd and /etc/group, after a `--user`. The three are separated by 0xFF."""

from contextlib import suppress
from types import SimpleNamespace

from streamsrv.common.errors import StreamError
from streamsrv.common.options import ExecOptions
from streamsrv.server.runtime.users import find_user

_FILES = b"\xffroot:x:0:0::/root:/bin/sh\napp:x:1000:10::/app:\n\xffroot:x:0:\nweb:x:33:app,b\n"
SEEDS = [user + _FILES for user in (b"app", b"1000:web", b"4294967296", b"root", b"7:0")]


def check(data: bytes) -> None:
    name, passwd, group, *_ = *data.split(b"\xff"), b"", b""
    files = SimpleNamespace(read=lambda path, most: passwd if path == "/etc/passwd" else group)
    with suppress(StreamError):
        user, home = find_user(files, ExecOptions(user=name.decode(errors="replace") or "app"))
        assert all(0 < number < 2**31 for number in (user.uid, user.gid, *user.groups))
        assert home and "\0" not in home
