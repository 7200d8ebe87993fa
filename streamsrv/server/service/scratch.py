"""Where the workers record their commands, so that those can be hung up after a crash."""

import os
import stat
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import trio

from streamsrv.common.tasks import background
from streamsrv.server.runtime.oci.scratch import clean_up, make_scratch
from streamsrv.server.unix.blocking import run_blocking
from .resources import as_config_errors


class ScratchRoot:
    """A private folder in memory, to hold a scratch folder for each worker.

    `open_scratch_root` owns it. `signal` is for the commands that are found in it at the end.
    """

    def __init__(self, path: Path, signal: int | None, nursery: trio.Nursery) -> None:
        self.path = path
        self._signal = signal
        self._nursery = nursery
        self._link: Path | None = None

    async def link_from(self, state_dir: Path) -> None:
        """Let the next server find it after a crash, and clean up what the last one has left."""
        if self._link:
            return
        link = state_dir / "scratch"
        with as_config_errors(state_dir):
            if earlier := await run_blocking(partial(_take_link, link), abandon_on_cancel=True):
                self._nursery.start_soon(_remove_root, earlier, self._signal)
            await run_blocking(partial(link.symlink_to, self.path), abandon_on_cancel=True)
        self._link = link

    async def _remove(self) -> None:
        await _remove_root(self.path, self._signal)
        if self._link:
            with suppress(OSError):
                self._link.unlink()


def _take_link(link: Path) -> Path | None:
    target = link.readlink() if link.is_symlink() else None
    link.unlink(missing_ok=True)
    return target


@asynccontextmanager
async def open_scratch_root(signal: int | None) -> AsyncIterator[ScratchRoot]:
    async with background() as nursery:
        with as_config_errors(Path("a scratch folder")):
            root = ScratchRoot(make_scratch(), signal, nursery)
        try:
            yield root
        finally:
            await root._remove()


async def _remove_root(path: Path, signal: int | None) -> None:
    with trio.CancelScope(shield=True), suppress(OSError):
        # After a reboot, the name may be that of a link or a folder which someone else has made.
        status = path.lstat()
        if status.st_mode == stat.S_IFDIR | 0o700 and status.st_uid == os.geteuid():
            for folder in list(path.iterdir()):
                await clean_up(folder, signal)
            path.rmdir()
