"""`streamsrv status`: whether the kubelet is under streamsrv, and what is wrong."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from streamsrv.common.errors import StreamError, Unavailable
from streamsrv.server.cluster.kubelet import running_kubelets
from streamsrv.server.control.messages import ServerStatus
from . import systemd, transaction
from .paths import (
    BYPASS_SERVICE,
    BYPASSED,
    INSTALLED_RELAY,
    PROGRAM,
    SERVICE,
    kubelet_link,
)
from .proof import server_status
from .record import Record, read_record
from .switch import find_kubelet_service


class StatusReport(NamedTuple):
    """Lines for an operator. All is well if there are no `problems`."""

    facts: list[str]
    problems: list[str]


def report(relay: str) -> StatusReport:
    record = read_record() if relay == INSTALLED_RELAY else None
    try:
        facts, problems = _of_server(server_status(relay))
    except Unavailable as error:
        facts, problems = ["The kubelet is NOT under streamsrv."], [str(error)]
    if record:
        problems += _problems_of_installation(record)
        if BYPASSED.exists():
            when = datetime.fromtimestamp(BYPASSED.stat().st_mtime, UTC)
            facts.append(f"The kubelet last began to bypass it at {when:%Y-%m-%d %H:%M:%S} UTC.")
    if transaction.is_pending():
        problems.append("an install has not finished; the host undoes it when its time is up")
    return StatusReport(facts, problems)


def _of_server(status: ServerStatus) -> StatusReport:
    release = status.worker_release or status.release
    problems = [f"the part '{part}' is down: {why}" for part, why in status.faults.items()]
    if any(kubelet.pid in status.kubelet_pids for kubelet in running_kubelets()):
        facts = [f"The kubelet is under streamsrv {release}."]
    else:
        facts = [f"The kubelet is NOT under streamsrv, though {release} is running."]
        problems.append("no kubelet has reached its runtime through the relay")
    facts.append(f"Open sessions: {status.sessions}. Running jobs: {status.running_jobs}.")
    if release != status.release:
        facts.append(f"The relay stays at {status.release} until the service is restarted.")
    return StatusReport(facts, problems)


def _problems_of_installation(record: Record) -> Iterator[str]:
    if not systemd.is_active(SERVICE):
        yield f"{SERVICE} is not running; see journalctl --unit {SERVICE}"
    if systemd.is_active(BYPASS_SERVICE):
        yield "the kubelet is bypassing streamsrv, so sessions are NOT AUDITED OR RECORDED"
    if not PROGRAM.exists():
        yield f"{PROGRAM} is missing; install again"
    try:
        path, text = find_kubelet_service().switch_file(kubelet_link(record.runtime_endpoint))
    except StreamError as error:
        yield str(error)
        return
    if transaction.differences({path: text.encode()}) or path != Path(record.kubelet_file):
        yield f"the kubelet's set-up has changed since {record.kubelet_file}; install again"
