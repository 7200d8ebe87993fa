"""Running a release's code, and comparing what it did with what today's code does."""

import os
import subprocess
import sys
from pathlib import Path

RELEASES = Path(__file__).parent / "releases"


def python_with(code):
    """The command line of a Python whose `streamsrv` is the one in the folder `code`.

    It has this environment's libraries. With -S, it does not have the editable install of today's
    code, which would otherwise supply any module that the folder lacks.
    """
    libraries = [path for path in sys.path if path.endswith("-packages")]
    search = os.pathsep.join([str(code), *libraries])
    return ["env", f"PYTHONPATH={search}", sys.executable, "-S", "-P"]


def output_of(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def differences(released, today, where=""):
    """One line for each thing that is gone or changed. An object may have gained keys."""
    if where.endswith("/resources"):  # discovery may list more of them
        released, today = ({each["name"]: each for each in listed} for listed in (released, today))
    if isinstance(released, dict) and isinstance(today, dict):
        gone = [f"{where}/{key} is gone" for key in released if key not in today]
        pairs = [(key, released[key], today[key]) for key in released if key in today]
    elif isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        gone, pairs = [], zip(range(len(today)), released, today, strict=True)
    elif type(released) is type(today) and released == today:
        return []
    elif where.endswith("/required/0") and isinstance(today, int) and today < released:
        return []  # a command may need fewer arguments
    else:
        return [f"{where} was {released!r}, and is {today!r}"]
    return gone + [line for key, *pair in pairs for line in differences(*pair, f"{where}/{key}")]
