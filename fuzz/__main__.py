"""Run fuzz targets under atheris, one after another. Exits non-zero if any has a finding."""

import argparse
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from . import TARGETS


def fuzz(name: str, seconds: int, folder: Path) -> None:
    """Never returns: libFuzzer ends the process."""
    import atheris

    with atheris.instrument_imports(include=["streamsrv", "wsproto", "json"]):
        target = import_module(f"fuzz.{name}")
    corpus = folder / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.SEEDS):
        (corpus / f"seed{number}").write_bytes(seed)
    flags = {
        "max_total_time": seconds,
        "max_len": 4096,
        "timeout": 25,
        "rss_limit_mb": 512,
        "print_final_stats": 1,
        "artifact_prefix": f"{folder}/{name}-",
    }
    argv = [name, str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
    atheris.Setup(argv, target.check)
    atheris.Fuzz()


def main() -> None:
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    parser.add_argument("target", nargs="?", choices=TARGETS, help="default: all")
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--out", type=Path, default="build/fuzz", help="corpora and findings")
    options = parser.parse_args()
    if options.target:
        fuzz(options.target, options.seconds, options.out)
    command = [sys.executable, "-m", "fuzz", *sys.argv[1:]]
    if failed := [name for name in TARGETS if subprocess.call([*command, name])]:
        sys.exit(f"failed: {', '.join(failed)}; the inputs are in {options.out}")


main()
