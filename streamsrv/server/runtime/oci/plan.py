"""What one `runc exec` is to do: the container's own settings, with the options applied."""

import posixpath
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from streamsrv.common.errors import NotFound, StreamError
from streamsrv.common.options import ExecOptions
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.server.runtime.toolbox import Toolbox
from streamsrv.server.runtime.users import find_user, groups_from_pod
from streamsrv.server.unix.children import UnixUser
from streamsrv.server.unix.rootfs import RootFs
from .container import OciContainer

# The last descriptor that `sh` can name, since scripts take theirs from 3 upwards.
TOOLBOX_FD = 9
_TOOLBOX_FOLDER = f"/proc/self/fd/{TOOLBOX_FD}"
_PROGRAM_FOLDERS = ("/bin", "/sbin", "/usr/bin", "/usr/sbin")


@dataclass
class Plan:
    """The file for `runc exec --process`, and what the launcher must do besides."""

    process: dict[str, Any]
    pipe_owner: tuple[int, int] | None  # who must own its pipes to open /dev/stdout, if not root
    uses_toolbox: bool = False

    @classmethod
    def plain(cls, container: OciContainer, command: Sequence[str], stdio: Stdio) -> "Plan":
        process = dict(container.process, args=list(command), terminal=stdio.tty)
        plan = cls(process, container.on_host(container.process.get("user") or {}))
        if stdio.tty:
            plan.set_variable("TERM", "xterm")
            if stdio.size:
                process["consoleSize"] = {"height": stdio.size.height, "width": stdio.size.width}
        return plan

    def set_variable(self, name: str, value: str) -> None:
        others = [line for line in self.process.get("env") or [] if not line.startswith(f"{name}=")]
        self.process["env"] = [*others, f"{name}={value}"]

    def apply(self, container: OciContainer, options: ExecOptions, toolbox: Toolbox | None) -> None:
        """This reads the container's files, so call it with `run_blocking`."""
        with closing(_files_of(container)) as files:
            if options.user:
                (uid, gid, groups), home = find_user(files, options, _pod_groups(container, files))
                identity = {"uid": uid, "gid": gid, "additionalGids": groups}
                self.process["user"] = (self.process.get("user") or {}) | identity
                self.pipe_owner = container.on_host(identity)
                self.set_variable("HOME", home)
            for name, value in options.env.items():
                self.set_variable(name, value)
            if options.workdir:
                self._enter(files, options.workdir)
            if toolbox:
                self._add_toolbox(files, toolbox, is_asked_for=options.toolbox)

    def _enter(self, files: RootFs, workdir: str) -> None:
        """The check also keeps out /proc/self/fd/N, which under an old runc leads to the host."""
        self.process["cwd"] = path = posixpath.join(self.process.get("cwd") or "/", workdir)
        try:
            files.check_folder(path)
        except OSError as error:
            raise StreamError(f"--workdir {workdir}: {error.strerror}") from None

    def _add_toolbox(self, files: RootFs, toolbox: Toolbox, *, is_asked_for: bool) -> None:
        lines = reversed(self.process.get("env") or [])
        path = next(
            (line.removeprefix("PATH=") for line in lines if line.startswith("PATH=")), None
        )
        folders = list(_PROGRAM_FOLDERS) if path is None else path.split(":")
        folder, name = posixpath.split(self.process["args"][0])
        is_missing = could_stand_in(toolbox, self.process["args"]) and not any(
            files.has_program(posixpath.join(self.process.get("cwd") or "/", each, name))
            for each in ([folder] if folder else folders)
        )
        if is_missing:
            self.process["args"][0] = f"{_TOOLBOX_FOLDER}/{name}"
        if is_missing or is_asked_for:
            self.set_variable("PATH", ":".join([*folders, _TOOLBOX_FOLDER]))
            self.uses_toolbox = True


def could_stand_in(toolbox: Toolbox, command: Sequence[str]) -> bool:
    """Whether the command is such as `sh` or `/bin/sh`."""
    folder, name = posixpath.split(command[0])
    return name in toolbox.names and folder in ("", *_PROGRAM_FOLDERS)


def _pod_groups(container: OciContainer, files: RootFs) -> Sequence[int]:
    if container.pod_groups is not None:
        return container.pod_groups
    user = container.process.get("user") or {}
    if not (groups := user.get("additionalGids")):
        return []
    return groups_from_pod(files, UnixUser(user.get("uid", 0), user.get("gid", 0), groups))


def _files_of(container: OciContainer) -> RootFs:
    with suppress(FileNotFoundError, ProcessLookupError):
        files = RootFs(f"/proc/{container.init.pid}/root")
        if container.is_running():  # so the pid was still the container's
            return files
        files.close()
    raise NotFound("the container is not running")
