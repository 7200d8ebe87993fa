"""`--user` against a tenant's /etc/passwd and /etc/group."""

import os
from contextlib import closing

import pytest

from streamsrv import ExecOptions, Refused, StreamError
from streamsrv.server.runtime.users import find_user
from streamsrv.server.unix.rootfs import RootFs

PASSWD = """# a comment:with:many:colons:in:it
broken line
app:x:1000:100:The app:/home/app:/bin/sh\r
toor:x:0:5::/:
wraps:x:4294967296:5::/:
admin:x:1001:1001::/:
"""
GROUP = "root:x:0:admin\nusers:x:100:\ndata:x:2000:other,app\napps:x:2001:application\n"


@pytest.fixture
def etc(tmp_path):
    (etc := tmp_path / "root/etc").mkdir(parents=True)
    (etc / "passwd").write_text(PASSWD)
    (etc / "group").write_text(GROUP)
    return etc


def find(etc, user):
    with closing(RootFs(str(etc.parent))) as files:
        found, home = find_user(files, ExecOptions(user=user))
    return *found, home


@pytest.mark.parametrize(
    ("user", "expected"),
    [
        ("app", (1000, 100, [100, 2000], "/home/app")),
        ("1000", (1000, 100, [100, 2000], "/home/app")),
        ("app:data", (1000, 2000, [2000], "/home/app")),
        ("admin:7", (1001, 7, [7], "/")),
        ("4321", (4321, 4321, [4321], "/")),
    ],
)
def test_a_user_has_its_groups_and_home(etc, user, expected):
    assert find(etc, user) == expected


@pytest.mark.parametrize("user", ["toor", "admin", "app:root"])
def test_root_by_another_name_is_refused(etc, user):
    with pytest.raises(Refused, match="--allow-exec-as any"):
        find(etc, user)


@pytest.mark.parametrize("user", ["wraps", "4294967296", "-1", "nobody", "app:none", "app:-1"])
def test_what_is_not_there_is_an_error(etc, user):
    with pytest.raises(StreamError, match=r"has no (user|group)"):
        find(etc, user)


@pytest.mark.parametrize("link", ["{outside}", "../../outside", "/proc/self/root{outside}"])
def test_a_link_does_not_lead_to_the_hosts_files(etc, tmp_path, link):
    outside = (etc / "passwd").rename(tmp_path / "outside")
    (etc / "passwd").symlink_to(link.format(outside=outside))
    with pytest.raises(StreamError, match="has no user app"):
        find(etc, "app")
    outside.rename(etc.parent / "outside")
    (etc / "passwd").unlink()
    (etc / "passwd").symlink_to("/outside")
    assert find(etc, "app")[0] == 1000


@pytest.mark.parametrize("name", ["passwd", "group"])
@pytest.mark.parametrize("trap", ["fifo", "huge", "loop"])
def test_a_trap_is_refused_at_once(etc, name, trap):
    if trap == "huge":
        os.truncate(etc / name, 2**40)
    else:
        (etc / name).unlink()
        os.mkfifo(etc / name) if trap == "fifo" else (etc / name).symlink_to(name)
    with pytest.raises(StreamError, match=f"cannot read the container's /etc/{name}"):
        find(etc, "app")
