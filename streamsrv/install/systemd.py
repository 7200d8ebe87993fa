"""Asking systemd, and reading and writing the command lines in its units."""

import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

from streamsrv.common.errors import StreamError

_TIMEOUT = 900  # a unit's own timeouts are what counts; RKE2 can take minutes to restart
_EXEC_START = re.compile(r"(?m)^[ \t]*ExecStart[ \t]*=((?:.*\\\r?\n)*.*)\n?")
_COMMENT = re.compile(r"(?m)^[ \t]*[#;].*\n")


def systemctl(*words: str) -> str:
    try:
        done = subprocess.run(
            ["systemctl", *words], capture_output=True, text=True, timeout=_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        raise StreamError(f"systemctl {' '.join(words)} did not return") from None
    if done.returncode:
        raise StreamError(f"systemctl {' '.join(words)} failed: {' '.join(done.stderr.split())}")
    return done.stdout


def show(unit: str, name: str) -> str:
    return systemctl("show", "--value", f"--property={name}", unit).strip()


def is_active(unit: str) -> bool:
    return show(unit, "ActiveState") in ("active", "reloading")


def services_by_main_pid() -> dict[int, str]:
    blocks = systemctl("show", "--property=Id,MainPID", "*.service").strip().split("\n\n")
    services = [dict(line.split("=", 1) for line in block.splitlines()) for block in blocks]
    return {int(each["MainPID"]): each["Id"] for each in services if each["MainPID"] != "0"}


def unit_files(unit: str) -> list[Path]:
    """A unit's own file and its drop-ins, in the order in which they apply."""
    names = [show(unit, "FragmentPath"), *show(unit, "DropInPaths").split()]
    return [Path(name) for name in names if name]


def exec_start(unit_text: str) -> str | None:
    """The last `ExecStart` in a unit file, on one line, with its variables left as they are."""
    lines = _EXEC_START.findall(_COMMENT.sub("", unit_text))
    return re.sub(r"[ \t]*\\\r?\n\s*", " ", lines[-1]).strip() if lines else None


def without_exec_start(unit_text: str) -> str:
    return _EXEC_START.sub("", unit_text)


def command_line(words: Iterable[object]) -> str:
    """Words that systemd passes on exactly: it expands no variable or specifier in them."""
    return " ".join(_quoted(str(word)) for word in words)


def _quoted(word: str) -> str:
    if re.fullmatch(r"[\w/=:.,@+-]+", word, re.ASCII):
        return word
    escaped = re.sub(r'[\\"\x00-\x1f\x7f]', lambda found: f"\\x{ord(found[0]):02x}", word)
    return '"' + escaped.replace("%", "%%").replace("$", "$$") + '"'
