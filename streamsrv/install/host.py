"""What a host must have for an installation, and the wait for its jobs."""

import os
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from streamsrv.common.errors import StreamError
from streamsrv.server.jobs.store import read_jobs
from . import systemd
from .paths import HOME, SERVICE

Say = Callable[[str], None]

_OLDEST_SYSTEMD = 239
_TOOLS = "systemctl", "sh", "cp", "dirname", "ln", "mkdir", "mv", "readlink", "rm", "rmdir", "sync"
_PROXIES = (
    Path("/usr/lib/systemd/systemd-socket-proxyd"),
    Path("/lib/systemd/systemd-socket-proxyd"),
)
_JOBS_POLL_INTERVAL = 1


def check_host() -> None:
    if os.geteuid():
        raise StreamError("this needs root")
    if not Path("/run/systemd/system").is_dir():
        raise StreamError("this host is not run by systemd")
    if missing := [tool for tool in _TOOLS if not shutil.which(tool)]:
        raise StreamError(f"this host lacks {', '.join(missing)}")
    version = systemd.systemctl("--version").split()[1]
    if int(version) < _OLDEST_SYSTEMD:
        raise StreamError(f"this host has systemd {version}, and {_OLDEST_SYSTEMD} is needed")


def check_writable(paths: Iterable[Path]) -> None:
    for path in paths:
        folder = next(parent for parent in path.parents if parent.exists())
        if not os.access(folder, os.W_OK):
            raise StreamError(f"{folder} is read-only; an immutable host is not supported")
        if path.is_relative_to(HOME) and os.statvfs(folder).f_flag & os.ST_NOEXEC:
            raise StreamError(f"{folder} is mounted noexec")


def find_proxy() -> Path:
    for path in _PROXIES:
        if path.exists():
            return path
    raise StreamError(
        "this host lacks systemd-socket-proxyd, which only --no-bypass can do without"
    )


def running_jobs(state_dir: Path) -> list[str]:
    """From the jobs' own records, so that it works for a server of any release."""
    if not systemd.is_active(SERVICE):
        return []
    return sorted(
        f"{job.name} in {job.scope.namespace}/{job.scope.pod}"
        for job in read_jobs(state_dir)
        if job.state == "running"
    )


def wait_for_jobs(state_dir: Path, say: Say, *, force: bool) -> None:
    named: list[str] = []
    while jobs := running_jobs(state_dir):
        if force:
            say(f"Ending these jobs: {', '.join(jobs)}")
            return
        if jobs != named:
            say(f"Waiting for these jobs, which --force would end: {', '.join(jobs)}")
            named = jobs
        time.sleep(_JOBS_POLL_INTERVAL)
