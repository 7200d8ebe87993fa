"""Finding and reading stored recordings. All of it blocks."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_NAME = re.compile(r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})\.cast")
# The title comes before the command, which may be long.
_TITLE = re.compile(rb'"title": ("(?:[^"\\]|\\.)*")')
_TITLE_PARTS = re.compile(r"(.*): (\w+) ([^/]*)/([^/]*)/([^/]*)", re.DOTALL)
_HEAD = 4096


class CastTitle(NamedTuple):
    """What a recording's title says."""

    user: str = ""
    verb: str = ""
    namespace: str = ""
    pod: str = ""
    container: str = ""


def is_session_id(text: str) -> bool:
    return bool(_NAME.fullmatch(f"{text}.cast"))


def recording_path(folder: Path, session_id: str) -> Path:
    return folder / f"{session_id}.cast"


def stored_recordings(folder: Path) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Each recording's id and file. Files that a server has not named are none of ours."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if (found := _NAME.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False):
                yield found[1], entry


def read_title(path: str | Path) -> CastTitle:
    with open(path, "rb") as file:
        title = _TITLE.search(file.read(_HEAD))
    parts = title and _TITLE_PARTS.fullmatch(str(parse_line(title[1])))
    return CastTitle(*parts.groups()) if parts else CastTitle()


def parse_line(line: bytes) -> Any:
    """A header or an event. None for a line that a crash has cut short."""
    try:
        return json.loads(line)
    except ValueError:
        return None
