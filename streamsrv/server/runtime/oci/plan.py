"""What one direct exec is to do: the container's own settings, with the options applied."""

import posixpath
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import trio

from streamsrv.common.errors import StreamError, Unavailable
from streamsrv.common.options import ExecOptions
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.server.runtime.toolbox import Toolbox
from streamsrv.server.runtime.users import ContainerFiles, find_user, groups_from_pod
from streamsrv.server.unix.blocking import run_blocking
from streamsrv.server.unix.children import UnixUser
from .container import OciContainer
from .syscallprogram import Call

START_TIMEOUT = 30
_PROGRAM_FOLDERS = ("/bin", "/sbin", "/usr/bin", "/usr/sbin")


class Plan:
    """The file for the OCI runtime's `exec --process`, and what its starter must do besides."""

    def __init__(self, container: OciContainer, command: Sequence[str], stdio: Stdio) -> None:
        self.container = container
        self.stdio = stdio
        self.process: dict[str, Any] = dict(
            container.process, args=list(command), terminal=stdio.tty
        )
        # Who must own its pipes to open /dev/stdout, if not root
        self.pipe_owner = container.on_host(container.process.get("user") or {})
        self.uses_toolbox = False
        self.programs: Mapping[int, Sequence[Call]] = {}  # see `Launcher.exec`
        if stdio.tty and not (container.keeps_term and self._variable("TERM")):
            self._set_variable("TERM", "xterm")
        if stdio.tty and stdio.size:
            self.process["consoleSize"] = {"height": stdio.size.height, "width": stdio.size.width}

    def apply(self, options: ExecOptions, files: ContainerFiles) -> None:
        """This reads the container's files, so call it with `in_time`."""
        if options.user:
            (uid, gid, groups), home = find_user(files, options, _pod_groups(self.container, files))
            identity = {"uid": uid, "gid": gid, "additionalGids": groups}
            self.process["user"] = (self.process.get("user") or {}) | identity
            self.pipe_owner = self.container.on_host(identity)
            self._set_variable("HOME", home)
            if uid and self.container.sandbox:
                self._drop_capabilities()
        for name, value in options.env.items():
            self._set_variable(name, value)
        if options.workdir:
            self._enter(files, options.workdir)

    def can_stand_in(self, toolbox: Toolbox) -> bool:
        """Whether the program is such as `sh` or `/bin/sh`."""
        folder, name = posixpath.split(self.process["args"][0])
        return name in toolbox.names and folder in ("", *_PROGRAM_FOLDERS)

    def paths(self) -> list[str]:
        """Where the OCI runtime will look for the program."""
        folder, name = posixpath.split(self.process["args"][0])
        folders = [folder] if folder else self._search_path()
        return [posixpath.join(self.process.get("cwd") or "/", each, name) for each in folders]

    def add_toolbox(self, folder: str, *, stands_in: bool) -> None:
        """Put `folder` last on PATH. With `stands_in`, the program comes from there."""
        if not self.uses_toolbox:
            self._set_variable("PATH", ":".join([*self._search_path(), folder]))
        if stands_in:
            self.process["args"][0] = f"{folder}/{posixpath.basename(self.process['args'][0])}"
        self.uses_toolbox = True

    def _drop_capabilities(self) -> None:
        """Linux does this when a user other than root starts a program. gVisor's exec does not."""
        sets = self.process.get("capabilities") or {}
        kept = sets.get("ambient") or []
        self.process["capabilities"] = sets | {"effective": kept, "permitted": kept}

    def _search_path(self) -> Sequence[str]:
        return _PROGRAM_FOLDERS if (path := self._variable("PATH")) is None else path.split(":")

    def _variable(self, name: str) -> str | None:
        """If it is set twice, as CRI-O does with PATH, the last counts."""
        return dict(line.partition("=")[::2] for line in self.process.get("env") or []).get(name)

    def _set_variable(self, name: str, value: str) -> None:
        others = [line for line in self.process.get("env") or [] if not line.startswith(f"{name}=")]
        self.process["env"] = [*others, f"{name}={value}"]

    def _enter(self, files: ContainerFiles, workdir: str) -> None:
        """The check also keeps out /proc/self/fd/N, which under an old runc leads to the host."""
        self.process["cwd"] = path = posixpath.join(self.process.get("cwd") or "/", workdir)
        try:
            files.check_folder(path)
        except OSError as error:
            raise StreamError(f"--workdir {workdir}: {error.strerror}") from None


async def in_time(read_files: Callable[[], None]) -> None:
    """A container's file system may never answer. Its thread is then left behind."""
    with trio.move_on_after(START_TIMEOUT):
        return await run_blocking(read_files, abandon_on_cancel=True)
    raise Unavailable(f"the container's files did not answer within {START_TIMEOUT} s")


def _pod_groups(container: OciContainer, files: ContainerFiles) -> Sequence[int]:
    if container.pod_groups is not None:
        return container.pod_groups
    user = container.process.get("user") or {}
    if not (groups := user.get("additionalGids")):
        return []
    return groups_from_pod(files, UnixUser(user.get("uid", 0), user.get("gid", 0), groups))
