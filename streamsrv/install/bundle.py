"""The bundle that this program runs from, and those that are installed."""

import filecmp
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from streamsrv.certs.files import write_atomically
from streamsrv.common.errors import StreamError
from streamsrv.server.unix.children import process_ids
from .paths import VERSIONS


@dataclass(frozen=True)
class Bundle:
    """A folder that `make bundle` has made. `build` is its version, and a hash of its files."""

    folder: Path
    build: str

    @property
    def installed(self) -> Path:
        return VERSIONS / self.build

    def damaged_files(self) -> list[Path]:
        """Those that its installed copy lacks, or has with another content."""
        if not self.installed.exists() or self.installed.samefile(self.folder):
            return []
        names = [p.relative_to(self.folder) for p in self.folder.rglob("*") if p.is_file()]
        _, different, missing = filecmp.cmpfiles(self.folder, self.installed, names, shallow=False)
        return [Path(name) for name in different + missing]

    def repair(self, name: Path) -> None:
        source, target = self.folder / name, self.installed / name
        target.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target, source.read_bytes(), source.stat().st_mode & 0o755)


def own_bundle() -> Bundle:
    folder = Path(sys.prefix).parent
    try:
        return Bundle(folder, (folder / "BUILD").read_text().strip())
    except FileNotFoundError:
        raise StreamError(
            "only a bundle can be installed: run make bundle, unpack it, and use its bin/streamsrv"
        ) from None


def remove_versions(*, keeping: set[Path]) -> None:
    """A version also stays while a process runs from it, since Python imports as it goes."""
    programs = []
    for pid in process_ids():
        with suppress(OSError):
            programs.append(Path(f"/proc/{pid}/exe").readlink())
    for folder in set(VERSIONS.iterdir()) - keeping:
        if not any(program.is_relative_to(folder.resolve()) for program in programs):
            shutil.rmtree(folder)
