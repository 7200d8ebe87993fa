"""Changing a host so that the host itself puts all back, unless the change is committed in time.

Each change is written to a journal before it is made. `undo.sh` plays that journal, and a systemd
timer runs it: so it needs neither the installer, nor Python, nor an API server. The timer is
enabled, and so also acts after a reboot.
"""

import fcntl
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from streamsrv.certs.files import write_atomically
from streamsrv.common.errors import StreamError
from .paths import ETC, LOCK, UNITS
from .systemd import systemctl

# For each path, its content, or the target of a link, or None for nothing there
Files = dict[Path, bytes | Path | None]

_FOLDER = ETC / "undo"
_PENDING = _FOLDER / "pending"
_SCRIPT = _FOLDER / "undo.sh"
_SERVICE, _TIMER = "streamsrv-undo.service", "streamsrv-undo.timer"
_NEW = ".streamsrv-new"  # as in undo.sh
_private = partial(os.open, mode=0o600)
_ENABLED = UNITS / "multi-user.target.wants" / _TIMER


@contextmanager
def only_installer() -> Iterator[None]:
    """Wait for any other installer on this host, and undo what a killed one has left."""
    with open(LOCK, "a", opener=_private) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if is_pending():
            _undo()
        yield


def is_pending() -> bool:
    return _FOLDER.exists()


def differences(files: Files) -> Files:
    return {path: wanted for path, wanted in files.items() if _read(path) != wanted}


class Transaction:
    """The changes of one `streamsrv install`. `changing_host` owns it."""

    def __init__(self) -> None:
        # The journal's parts, in the order in which they are played
        self._files: list[str] = []
        self._commands: list[str] = []
        self._folders: list[str] = []

    def write(self, files: Files) -> None:
        for path, wanted in files.items():
            self._make_folder(path.parent)
            if os.path.lexists(path):
                name = str(len(self._files))
                shutil.copy2(path, _PENDING / name, follow_symlinks=False)
                self._files.insert(0, f"restore {name} {path}")
            else:
                self._files.insert(0, f"remove - {path}")
            self._save()
            _write(path, wanted)
        _sync(ETC, *(path.parent for path in files))

    def copy_tree(self, source: Path, target: Path) -> None:
        self._make_folder(target.parent)
        new = Path(f"{target}{_NEW}")
        self._folders[:0] = f"rmtree - {new}", f"rmtree - {target}"
        self._save()
        shutil.copytree(source, new, copy_function=shutil.copy, dirs_exist_ok=True)
        _sync(new)
        new.rename(target)

    def on_undo(self, commands: Sequence[tuple[str, str]]) -> None:
        """Once the files are back, run `systemctl VERB UNIT` for each of these, and for no other.

        Call it before writing the files that call for them: a reboot would apply those at once.
        """
        self._commands = [f"systemctl {verb} {unit}" for verb, unit in commands]
        self._save()

    def _make_folder(self, folder: Path) -> None:
        if not folder.exists():
            self._make_folder(folder.parent)
            self._folders.insert(0, f"rmdir - {folder}")
            self._save()
            folder.mkdir(mode=0o755)

    def _save(self) -> None:
        lines = [*self._files, "systemctl daemon-reload", *self._commands, *self._folders]
        try:
            write_atomically(_PENDING / "journal", os.fsencode("\n".join(lines) + "\n"))
        except FileNotFoundError:
            raise StreamError("the time is up") from None
        _sync(ETC)


@contextmanager
def changing_host(seconds: float) -> Iterator[Transaction]:
    """Commit if the block ends well within `seconds`. Otherwise all is undone."""
    transaction = Transaction()
    try:
        _PENDING.mkdir(mode=0o700, parents=True)
        transaction.on_undo([])
        _arm(seconds)
        yield transaction
        try:
            _PENDING.rename(_FOLDER / "committed")
        except FileNotFoundError:
            raise StreamError("the time is up") from None
        _sync(ETC)
    finally:
        _undo()  # after a commit, this only removes the timer


def _arm(seconds: float) -> None:
    service = f"""\
[Unit]
Description=Undo a streamsrv install that did not finish

[Service]
Type=oneshot
ExecStart=/bin/sh {_SCRIPT} {_FOLDER}
"""
    timer = f"[Timer]\nOnActiveSec={seconds:.0f}\nAccuracySec=1\n"
    _write(_SCRIPT, Path(__file__).with_name("undo.sh").read_bytes())
    _write(UNITS / _SERVICE, service.encode())
    _write(UNITS / _TIMER, timer.encode())
    _ENABLED.parent.mkdir(exist_ok=True)
    _write(_ENABLED, UNITS / _TIMER)
    systemctl("daemon-reload")
    systemctl("start", _TIMER)


def _undo() -> None:
    """As a service of its own, so that it goes on if the installer is killed meanwhile."""
    if (UNITS / _SERVICE).exists():
        systemctl("start", _SERVICE)
    else:  # the timer was never armed, so nothing else has changed; or it has done its work
        Path(f"{UNITS / _SERVICE}{_NEW}").unlink(missing_ok=True)
        shutil.rmtree(_FOLDER, ignore_errors=True)
        with suppress(OSError):
            ETC.rmdir()


def _read(path: Path) -> bytes | Path | None:
    if path.is_symlink():
        return path.readlink()
    return path.read_bytes() if path.exists() else None


def _write(path: Path, wanted: bytes | Path | None) -> None:
    """The temporary file has a fixed name, so that an undo can remove it too."""
    new = Path(f"{path}{_NEW}")
    new.unlink(missing_ok=True)
    if wanted is None:
        path.unlink(missing_ok=True)
        return
    if isinstance(wanted, Path):
        new.symlink_to(wanted)
    else:
        with open(new, "xb", opener=_private) as file:
            file.write(wanted)
            file.flush()
            os.fchmod(file.fileno(), path.stat().st_mode & 0o777 if path.exists() else 0o644)
            os.fsync(file)
    new.replace(path)


def _sync(*paths: Path) -> None:
    """Only their file systems: syncing all would wait for every tenant's volume."""
    if subprocess.run(["sync", "-f", *paths]).returncode:
        raise StreamError("the changes cannot be written to the disk")
