"""Formatting the findings of a run as text, JSON or JUnit XML."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

from .runner import Finding


def progress(finding: Finding, done: int, total: int) -> str:
    verdict = "FAIL" if finding.verdict == "fail" else finding.verdict
    why = f"  ({finding.detail})" if finding.verdict == "skip" else ""
    return f"[{done:>{len(str(total))}}/{total}] {verdict}  {finding.check.name}{why}"


def as_text(findings: Sequence[Finding], seconds: float) -> str:
    failures = [finding for finding in findings if finding.verdict == "fail"]
    parts = ["\n".join(_failure(finding)) for finding in failures]
    counts = Counter(finding.verdict for finding in findings)
    levels = Counter(finding.check.level for finding in failures)
    split = f" ({levels['required']} required, {levels['robust']} robust)" if failures else ""
    total = f"{counts['pass']} passed, {counts['fail']} failed{split}, {counts['skip']} skipped"
    parts += ["\n".join(_matrix(findings)), f"{total} in {seconds:.0f} s"]
    return "\n\n".join(filter(None, parts))


def _failure(finding: Finding) -> Iterator[str]:
    yield f"FAIL {finding.check.name} ({finding.check.level})"
    yield f"  {finding.check.statement}"
    for attempt in finding.attempts:
        if attempt.verdict == "fail":
            if len(finding.attempts) > 1:
                yield f"  over {attempt.transport}"
            yield f"    expected: {attempt.expected}"
            yield f"    seen:     {attempt.seen}"
            yield "    last frames (> sent, < received):"
            yield from (f"      {line}" for line in attempt.frames)


def _matrix(findings: Sequence[Finding]) -> Iterator[str]:
    """The lines of a table with a row for each protocol version and a column for each transport."""
    cells = {finding.check.cell: finding.verdict for finding in findings if finding.check.cell}
    if not cells:
        return
    rows, columns = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    table = [["", *columns]]
    table += [[row, *(cells.get((row, column), "-") for column in columns)] for row in rows]
    width = max(map(len, rows))
    for name, *verdicts in table:
        yield (f"{name:{width}}" + "".join(f"  {verdict:9}" for verdict in verdicts)).rstrip()


def as_json(findings: Sequence[Finding]) -> str:
    checks = [
        {"name": f.check.name, "level": f.check.level, "outcome": f.verdict, "detail": f.detail}
        for f in findings
    ]
    return json.dumps({"checks": checks}, indent=2)


def as_junit(findings: Sequence[Finding], seconds: float) -> bytes:
    counts = Counter(finding.verdict for finding in findings)
    root = ElementTree.Element("testsuites")
    totals = {"tests": len(findings), "failures": counts["fail"], "skipped": counts["skip"]}
    attributes = {name: str(count) for name, count in totals.items()}
    suite = ElementTree.SubElement(
        root, "testsuite", attributes, name="streamsrv conform", errors="0", time=f"{seconds:.3f}"
    )
    for finding in findings:
        name, time = finding.check.name, f"{finding.seconds:.3f}"
        family = name.partition(".")[0]
        case = ElementTree.SubElement(suite, "testcase", name=name, classname=family, time=time)
        if finding.verdict == "fail":
            level = finding.check.level
            failure = ElementTree.SubElement(case, "failure", message=finding.detail, type=level)
            failure.text = "\n".join(_failure(finding))
        elif finding.verdict == "skip":
            ElementTree.SubElement(case, "skipped", message=finding.detail)
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return document
