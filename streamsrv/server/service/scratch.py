"""Where the workers record their commands, so that those can be hung up after a crash."""

import os
import stat
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

from streamsrv.common.tasks import background
from streamsrv.server.runtime.oci.scratch import clean_up, make_scratch
from .lifecycle import as_config_errors


@asynccontextmanager
async def open_scratch_root(state_dir: Path, signal: int | None) -> AsyncIterator[Path]:
    """A private folder in memory, to hold a scratch folder for each worker.

    The state folder links to it, so the next server can send `signal` to what a crash left.
    """
    link = state_dir / "scratch"
    with as_config_errors(state_dir):
        earlier = link.readlink() if link.is_symlink() else None
        link.unlink(missing_ok=True)
        path = make_scratch()
    try:
        with as_config_errors(state_dir):
            link.symlink_to(path)
        async with background() as nursery:
            if earlier:
                nursery.start_soon(_remove_root, earlier, signal)
            yield path
    finally:
        await _remove_root(path, signal)
        link.unlink(missing_ok=True)


async def _remove_root(path: Path, signal: int | None) -> None:
    with trio.CancelScope(shield=True), suppress(OSError):
        # After a reboot, the name may be that of a link or a folder which someone else has made.
        status = path.lstat()
        if status.st_mode == stat.S_IFDIR | 0o700 and status.st_uid == os.geteuid():
            for folder in list(path.iterdir()):
                await clean_up(folder, signal)
            path.rmdir()
