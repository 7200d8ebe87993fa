"""An earlier report, whose failures are known and so do not fail a run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from streamsrv.common.documents import load_documents
from streamsrv.common.errors import ConfigError
from streamsrv.common.limits import MiB
from .attempt import Verdict
from .runner import Finding

Change = Literal["known", "new", "fixed"]

_MAX_SIZE = 8 * MiB


class _EarlierFinding(msgspec.Struct):
    """An entry of a JSON report."""

    name: str
    outcome: Verdict


class _EarlierReport(msgspec.Struct):
    """A JSON report."""

    checks: list[_EarlierFinding]


@dataclass(frozen=True)
class Baseline:
    """The names of the checks that failed in an earlier report. They need not exist any more."""

    failures: frozenset[str]

    def change(self, finding: Finding) -> Change | None:
        has_failed = finding.check.name in self.failures
        if finding.verdict == "fail":
            return "known" if has_failed else "new"
        return "fixed" if has_failed and finding.verdict == "pass" else None


def load_baseline(path: Path) -> Baseline:
    """Raises `ConfigError`."""
    try:
        with path.open("rb") as file:
            if len(data := file.read(_MAX_SIZE + 1)) > _MAX_SIZE:
                raise ConfigError(f"it is over {_MAX_SIZE // MiB} MiB")
        if not (documents := load_documents(data)):
            raise ConfigError("it is empty")
        reports = [msgspec.convert(document, _EarlierReport) for document in documents]
    except OSError as error:
        raise ConfigError(f"cannot read the baseline {path}: {error.strerror}") from None
    except (ConfigError, msgspec.ValidationError) as error:
        raise ConfigError(f"the baseline {path} is not a report from --json: {error}") from None
    return Baseline(frozenset(c.name for r in reports for c in r.checks if c.outcome == "fail"))
