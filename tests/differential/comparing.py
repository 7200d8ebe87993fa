"""Judging the two outcomes of each program."""

from collections import Counter

from .intended import INTENDED

SAME, UNINTENDED = "Same", "Unintended"


def _differing(one, other):
    return sorted(part for part in one.keys() | other.keys() if one.get(part) != other.get(part))


def _explanation(program, stock, part):
    return next((d.name for d in INTENDED if d.explains(program, stock, part)), UNINTENDED)


def judge(program, stock, ours):
    """SAME alone, UNINTENDED alone, or the names of the intended differences that showed."""
    names = {_explanation(program, stock, part) for part in _differing(stock, ours)}
    if ours != program.truth or UNINTENDED in names:
        return {UNINTENDED}
    return names or {SAME}


def _brief(value):
    if isinstance(value, bytes) and len(value) > 160:
        return f"{len(value)} bytes, {value[:40]} ... {value[-120:]}"
    return "absent" if value is None else repr(value)


def describe(program, **outcomes):
    """The program, and each part in which one of the outcomes departs from the truth."""
    lines = [str(program)]
    parts = {part for outcome in outcomes.values() for part in _differing(program.truth, outcome)}
    for part in sorted(parts):
        lines.append(f"  {part}")
        for label, outcome in {"truth": program.truth, **outcomes}.items():
            lines.append(f"    {label:10}{_brief(outcome.get(part))}")
    return "\n".join(lines)


def compare(programs, on_stock, on_streamsrv):
    """How often each verdict was given, and a description of each unintended difference."""
    counts = Counter(dict.fromkeys([SAME, *(d.name for d in INTENDED), UNINTENDED], 0))
    failures = []
    for program, stock, ours in zip(programs, on_stock, on_streamsrv, strict=True):
        verdicts = judge(program, stock, ours)
        counts.update(verdicts)
        if UNINTENDED in verdicts:
            failures.append(describe(program, stock=stock, streamsrv=ours))
    return counts, failures
