"""`--user`: finding a user in a container's /etc/passwd and /etc/group."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from streamsrv.common import limits
from streamsrv.common.errors import StreamError, describe
from streamsrv.common.options import ExecOptions, root_refusal
from streamsrv.server.unix.children import UnixUser

_MAX_FILE = 1 * limits.MiB
_MAX_ID = 2**31 - 1
_MAX_GROUPS = 1024


class ContainerFiles(Protocol):
    """A container's files: a `RootFs`, or those in a sandbox. It blocks, and raises `OSError`."""

    def read(self, path: str, most: int) -> bytes: ...

    def check_folder(self, path: str) -> None: ...


class Login(NamedTuple):
    """A user, and their home folder."""

    user: UnixUser
    home: str


def find_user(files: ContainerFiles, options: ExecOptions, pod_groups: Sequence[int] = ()) -> Login:
    """Raises `Refused` for a root that is not allowed, and `StreamError`. This blocks.

    A number that /etc/passwd lacks has the group of that number. A given group replaces those that
    the files give the user. `pod_groups` are added, except for 0 where root is not allowed.
    """
    assert options.user
    user, _, group = options.user.partition(":")
    uid, gid, name, home = _number(user), _number(user), None, "/"
    for row in _rows(files, "/etc/passwd", 6):
        is_wanted = row[0] == user if uid is None else _number(row[2]) == uid
        if is_wanted and _number(row[3]) is not None:
            uid, gid, name, home = _number(row[2]), _number(row[3]), row[0], row[5] or home
            break
    if uid is None or gid is None:
        raise StreamError(f"--user: the container's /etc/passwd has no user {user}")
    groups = _rows(files, "/etc/group", 4) if name or _number(group) is None else []
    if not group:
        others = [_number(row[2]) for row in groups if name in row[3].split(",")]
    elif (given := _number(group)) is not None:
        gid, others = given, []
    elif found := [n for row in groups if row[0] == group and (n := _number(row[2])) is not None]:
        gid, others = found[0], []
    else:
        raise StreamError(f"--user: the container's /etc/group has no group {group}")
    gids = list(dict.fromkeys([gid, *(each for each in others if each is not None)]))
    if not options.allow_root and 0 in (uid, *gids):
        raise root_refusal(options.user)
    if len(gids) > _MAX_GROUPS:
        raise StreamError(f"--user: {user} is in more than {_MAX_GROUPS} groups")
    gids += [each for each in pod_groups if each != 0 or options.allow_root]
    return Login(UnixUser(uid, gid, list(dict.fromkeys(gids))), home)


def groups_from_pod(files: ContainerFiles, user: UnixUser) -> list[int]:
    """Those groups of a container's own `user` that its image does not account for. This blocks.

    An OCI spec does not tell the two kinds apart, so a group that is of both is left out.
    """
    from_image: set[int | None] = {0} if user.gid == 0 else set()  # the default for any user
    for name, _, uid, gid, *_ in _rows(files, "/etc/passwd", 6):
        if _number(uid) == user.uid:
            groups = _rows(files, "/etc/group", 4)
            from_image.add(_number(gid))
            from_image.update(_number(row[2]) for row in groups if name in row[3].split(","))
            break
    return [group for group in user.groups if group not in from_image]


def _number(text: str) -> int | None:
    """To the kernel, a larger one could mean 0, or no change."""
    is_number = text.isascii() and text.isdecimal() and len(text) <= 10
    return int(text) if is_number and int(text) <= _MAX_ID else None


def _rows(files: ContainerFiles, path: str, width: int) -> list[list[str]]:
    try:
        text = files.read(path, _MAX_FILE).decode(errors="replace").replace("\0", "\ufffd")
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise StreamError(
            f"--user: cannot read the container's {path}: {describe(error)}"
        ) from None
    rows = (line.strip().split(":") for line in text.split("\n") if line.count(":") >= width - 1)
    return [row for row in rows if not row[0].startswith("#")]
