"""Results for people, for scripts and for CI."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

from .runner import Result


def progress(result: Result, done: int, total: int) -> str:
    outcome = "FAIL" if result.outcome == "fail" else result.outcome
    why = f"  ({result.detail})" if result.outcome == "skip" else ""
    return f"[{done:>{len(str(total))}}/{total}] {outcome}  {result.check.name}{why}"


def as_text(results: Sequence[Result], seconds: float) -> str:
    failures = [result for result in results if result.outcome == "fail"]
    parts = ["\n".join(_failure(result)) for result in failures]
    counts = Counter(result.outcome for result in results)
    levels = Counter(result.check.level for result in failures)
    split = f" ({levels['required']} required, {levels['robust']} robust)" if failures else ""
    total = f"{counts['pass']} passed, {counts['fail']} failed{split}, {counts['skip']} skipped"
    parts += ["\n".join(_matrix(results)), f"{total} in {seconds:.0f} s"]
    return "\n\n".join(filter(None, parts))


def _failure(result: Result) -> Iterator[str]:
    yield f"FAIL {result.check.name} ({result.check.level})"
    yield f"  {result.check.statement}"
    for verdict in result.verdicts:
        if verdict.outcome == "fail":
            if len(result.verdicts) > 1:
                yield f"  over {verdict.transport}"
            yield f"    expected: {verdict.expected}"
            yield f"    seen:     {verdict.seen}"
            yield "    last frames (> sent, < received):"
            yield from (f"      {line}" for line in verdict.frames)


def _matrix(results: Sequence[Result]) -> Iterator[str]:
    cells = {result.check.cell: result.outcome for result in results if result.check.cell}
    if not cells:
        return
    rows, columns = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    table = [["", *columns]]
    table += [[row, *(cells.get((row, column), "-") for column in columns)] for row in rows]
    width = max(map(len, rows))
    for name, *outcomes in table:
        yield (f"{name:{width}}" + "".join(f"  {outcome:9}" for outcome in outcomes)).rstrip()


def as_json(results: Sequence[Result]) -> str:
    checks = [
        {"name": r.check.name, "level": r.check.level, "outcome": r.outcome, "detail": r.detail}
        for r in results
    ]
    return json.dumps({"checks": checks}, indent=2)


def as_junit(results: Sequence[Result], seconds: float) -> bytes:
    counts = Counter(result.outcome for result in results)
    root = ElementTree.Element("testsuites")
    totals = {"tests": len(results), "failures": counts["fail"], "skipped": counts["skip"]}
    attributes = {name: str(count) for name, count in totals.items()}
    suite = ElementTree.SubElement(
        root, "testsuite", attributes, name="streamsrv conform", errors="0", time=f"{seconds:.3f}"
    )
    for result in results:
        name, time = result.check.name, f"{result.seconds:.3f}"
        family = name.partition(".")[0]
        case = ElementTree.SubElement(suite, "testcase", name=name, classname=family, time=time)
        if result.outcome == "fail":
            level = result.check.level
            failure = ElementTree.SubElement(case, "failure", message=result.detail, type=level)
            failure.text = "\n".join(_failure(result))
        elif result.outcome == "skip":
            ElementTree.SubElement(case, "skipped", message=result.detail)
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return document
