"""Run generated shell programs on the lab's stock node and under streamsrv, and compare."""

import argparse
import sys
from collections import Counter

from tests.support import signals
from tests.support.tools import LAB, STREAMSRV
from .comparing import UNINTENDED, compare
from .generator import programs
from .nodes import on_stock, on_streamsrv
from .pods import KINDS

BATCH = 500  # programs whose outcomes are held in memory at once


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    parser.add_argument("--programs", type=int, default=100, help="how many (default: 100)")
    parser.add_argument("--seed", type=int, default=0, help="that of the first; the rest count up")
    parser.add_argument("--server", help="a `streamsrv` program to test instead of this checkout's")
    parser.add_argument("--pod", choices=KINDS, default="runc", help="what runs the pod")
    args = parser.parse_args()
    if not LAB:
        parser.error("run it inside the lab: see docs/testing.md")
    if args.programs < 1:
        parser.error("--programs must be at least 1")
    signals.restore_for_children()

    server = [args.server] if args.server else STREAMSRV
    totals = Counter()
    for done in range(0, args.programs, BATCH):
        batch = programs(min(BATCH, args.programs - done), args.seed + done, args.pod)
        stock, ours = on_stock(batch, args.pod), on_streamsrv(batch, kind=args.pod, server=server)
        counts, failures = compare(batch, stock, ours)
        totals.update(counts)
        for failure in failures:
            print(failure, end="\n\n", flush=True)
    print(f"Of {args.programs} programs (one may show several intended differences):")
    for verdict, count in totals.items():
        print(f"{count:7}  {verdict}")
    if totals[UNINTENDED]:
        print("To replay one alone, pass --programs 1 --seed SEED.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
