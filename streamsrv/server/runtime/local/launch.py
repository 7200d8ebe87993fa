"""Starting one process of a local container."""

import errno
import os
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from streamsrv.common.errors import StreamError, Unsupported
from streamsrv.common.options import ExecOptions
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.server.runtime.users import find_user
from streamsrv.server.unix.children import ChildProcess, start_process
from streamsrv.server.unix.hostname import with_hostname
from streamsrv.server.unix.pipes import set_terminal_size
from streamsrv.server.unix.rootfs import RootFs
from .manifests import ContainerSpec, Manifest
from .rights import Rights, pod_groups, rights_of

_INHERITED_VARIABLES = ("PATH", "HOME", "LANG", "TZ")


@dataclass(frozen=True)
class Launch:
    """The surroundings in which a container's processes start. It holds no resources."""

    manifest: Manifest
    spec: ContainerSpec
    env: dict[str, str]
    cwd: str
    rights: Rights

    @classmethod
    def of(cls, manifest: Manifest, spec: ContainerSpec, own_env: dict[str, str]) -> "Launch":
        inherited = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
        if (rights := manifest.rights(spec)).home:
            inherited["HOME"] = rights.home
        env = {"PATH": os.defpath, **inherited, "HOSTNAME": manifest.hostname, **own_env}
        return cls(manifest, spec, env, os.path.abspath(spec.working_dir), rights)

    def with_options(self, options: ExecOptions) -> "Launch":
        launch = self._as_user(options) if options.user else self
        cwd = os.path.join(self.cwd, options.workdir) if options.workdir else self.cwd
        return replace(launch, env=launch.env | dict(options.env), cwd=cwd)

    def lacks(self, program: str, tools: Path) -> bool:
        """Whether `program` is a name that the toolbox has, and `PATH` has not."""
        return "/" not in program and not self._which(program) and os.path.exists(tools / program)

    def with_tools(self, tools: Path) -> "Launch":
        return replace(self, env=self.env | {"PATH": f"{self.env['PATH']}:{tools}"})

    def _as_user(self, options: ExecOptions) -> "Launch":
        with closing(RootFs("/")) as files:
            user, home = find_user(files, options, pod_groups(self.manifest.spec.security_context))
        if os.geteuid():
            if (user.uid, user.gid) != (os.geteuid(), os.getegid()):
                raise Unsupported("--user: only a server that is root can change the user")
            return self
        identity = {"runAsUser": user.uid, "runAsGroup": user.gid, "runAsNonRoot": False}
        rights = rights_of(
            self.manifest.spec.security_context, self.spec.security_context | identity
        )
        return replace(self, env=self.env | {"HOME": home}, rights=replace(rights, user=user))

    def _which(self, program: str) -> str | None:
        folders = (os.path.join(self.cwd, part) for part in self.env["PATH"].split(":"))
        return shutil.which(program, path=":".join(folders))

    def start(self, command: Sequence[str], stdio: Stdio) -> ChildProcess:
        child, program = ChildProcess(), command[0]
        try:
            self._check_startable(program)
            if options := self.rights.setpriv_options:
                command = [_util_linux("setpriv"), *options, "--", *command]
            hostname = self.manifest.spec.hostname
            with with_hostname(hostname) if hostname else nullcontext():
                if stdio.tty:
                    child.pid = self._start_on_terminal(child, command, stdio)
                else:
                    with child.open_pipes(stdio) as fds:
                        child.pid = self._spawn(command, fds, self.env, new_session=True)
        except (OSError, ValueError) as error:
            child.close()
            why = getattr(error, "strerror", None) or error
            raise StreamError(f'cannot start "{program}": {why}') from None
        return child

    def _check_startable(self, program: str) -> None:
        """Raise `OSError` early. On a terminal, `setsid` would print these errors as output."""
        if not os.path.isdir(self.cwd):
            raise OSError(errno.ENOENT, f"the working directory {self.cwd} does not exist")
        if "/" not in program:
            if not self._which(program):
                raise OSError(errno.ENOENT, "executable file not found in $PATH")
        elif not shutil.which(path := os.path.join(self.cwd, program)):
            number = errno.EACCES if os.path.exists(path) else errno.ENOENT
            raise OSError(number, os.strerror(number))

    def _start_on_terminal(self, child: ChildProcess, command: Sequence[str], stdio: Stdio) -> int:
        # `setsid -c` sets the controlling terminal. A `preexec_fn` forces a fork, 5 times slower.
        setsid = _util_linux("setsid")
        try:
            master, slave = os.openpty()
        except OSError as error:
            raise OSError(error.errno, f"cannot open a terminal: {error.strerror}") from None
        try:
            child.take_terminal(master, stdio)
            if stdio.size:
                set_terminal_size(master, stdio.size)
            argv, env = [setsid, "-c", "--", *command], {"TERM": "xterm", **self.env}
            return self._spawn(argv, [slave] * 3, env, new_session=False)
        finally:
            os.close(slave)

    def _spawn(
        self, argv: Sequence[str], fds: Sequence[int], env: dict[str, str], *, new_session: bool
    ) -> int:
        if user := self.rights.user:  # or it could not open its own streams again, as /dev/stdout
            for fd in {*fds} - {subprocess.DEVNULL}:
                os.fchown(fd, user.uid, user.gid)
        return start_process(argv, fds, env=env, cwd=self.cwd, new_session=new_session, user=user)


def _util_linux(program: str) -> str:
    if not (path := shutil.which(program) or shutil.which(program, path=os.defpath)):
        raise OSError(errno.ENOENT, f"this needs the {program} program of util-linux")
    return path
