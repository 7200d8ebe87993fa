"""Formatting the findings of a run as text, JSON or JUnit XML."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

from .baseline import Baseline, Change
from .runner import Finding

_FIXED = "failed in the baseline, and now passes"


def progress(finding: Finding, done: int, total: int, baseline: Baseline | None) -> str:
    verdict = "FAIL" if finding.verdict == "fail" else finding.verdict
    note = finding.detail if finding.verdict == "skip" else baseline and baseline.change(finding)
    suffix = f"  ({note})" if note else ""
    return f"[{done:>{len(str(total))}}/{total}] {verdict}  {finding.check.name}{suffix}"


@dataclass(frozen=True)
class Report:
    """The findings of one run of the command `title`."""

    title: str
    findings: Sequence[Finding]
    seconds: float
    baseline: Baseline | None = None

    @property
    def failures(self) -> list[Finding]:
        """Those that fail the run, which known ones do not."""
        return [f for f in self.findings if f.verdict == "fail" and self._change(f) != "known"]

    def _change(self, finding: Finding) -> Change | None:
        return self.baseline.change(finding) if self.baseline else None

    def _with(self, change: Change) -> list[Finding]:
        return [finding for finding in self.findings if self._change(finding) == change]

    def as_text(self) -> str:
        known, fixed = self._with("known"), self._with("fixed")
        parts = ["\n".join(_failure(finding)) for finding in self.failures]
        parts.append("\n".join(f"known  {f.check.name} ({f.check.level})" for f in known))
        parts.append("\n".join(f"fixed  {f.check.name}: {_FIXED}" for f in fixed))
        counts = Counter(finding.verdict for finding in self.findings)
        levels = Counter(finding.check.level for finding in self.failures)
        totals = [f"{counts['pass']} passed", f"{levels.total()} failed"]
        if levels:
            totals[1] += f" ({levels['required']} required, {levels['robust']} robust)"
        if self.baseline:
            totals += [f"{len(known)} known", f"{len(fixed)} fixed"]
        totals.append(f"{counts['skip']} skipped in {self.seconds:.0f} s")
        parts += ["\n".join(_matrix(self.findings)), ", ".join(totals)]
        return "\n\n".join(filter(None, parts))

    def as_json(self) -> str:
        """A known failure keeps the outcome `fail`, so that any report can be the next baseline."""
        checks = [
            {"name": f.check.name, "level": f.check.level, "outcome": f.verdict, "detail": f.detail}
            | ({"baseline": change} if (change := self._change(f)) else {})
            for f in self.findings
        ]
        return json.dumps({"checks": checks}, indent=2)

    def as_junit(self) -> bytes:
        root = ElementTree.Element("testsuites")
        suite = ElementTree.SubElement(root, "testsuite", name=self.title, errors="0")
        suite.extend([self._test_case(finding) for finding in self.findings])
        for total, path in (("tests", "*"), ("failures", "*/failure"), ("skipped", "*/skipped")):
            suite.set(total, str(len(suite.findall(path))))
        suite.set("time", f"{self.seconds:.3f}")
        ElementTree.indent(root)
        document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
        return document

    def _test_case(self, finding: Finding) -> ElementTree.Element:
        name, change, time = finding.check.name, self._change(finding), f"{finding.seconds:.3f}"
        case = ElementTree.Element("testcase", name=name, classname=name.split(".")[0], time=time)
        if change == "known":  # JUnit has no expected failure, and pytest writes one like this
            ElementTree.SubElement(case, "skipped", message=f"known failure: {finding.detail}")
        elif change == "fixed":
            ElementTree.SubElement(case, "system-out").text = _FIXED
        elif finding.verdict == "fail":
            level = finding.check.level
            failure = ElementTree.SubElement(case, "failure", message=finding.detail, type=level)
            failure.text = "\n".join(_failure(finding))
        elif finding.verdict == "skip":
            ElementTree.SubElement(case, "skipped", message=finding.detail)
        return case


def _failure(finding: Finding) -> Iterator[str]:
    yield f"FAIL {finding.check.name} ({finding.check.level})"
    yield f"  {finding.check.statement}"
    for transport, attempt in finding.attempts.items():
        if attempt.verdict == "fail":
            if len(finding.attempts) > 1:
                yield f"  over {transport}"
            yield f"    expected: {attempt.expected}"
            yield f"    seen:     {attempt.seen}"
            if attempt.hint:
                yield f"    likely cause: {attempt.hint}"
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
