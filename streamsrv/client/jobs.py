"""The list of a container's jobs."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import msgspec

from streamsrv.common.errors import StreamError
from .container import PodContainer


@dataclass(frozen=True, slots=True)
class JobInfo:
    """A job, as `streamsrv:jobs --json` describes it."""

    name: str
    state: Literal["running", "exited", "failed"]
    command: Sequence[str]
    started: datetime
    finished: datetime | None
    exit_code: int | None
    message: str  # why it has failed
    stdin_bytes: int
    stdout_bytes: int
    stderr_bytes: int
    blocked: bool = False  # whether it waits for room in its spool
    user: str = ""  # who has started it
    groups: Sequence[str] = ()
    identity: str = "unknown"  # how that is known


async def describe_jobs(container: PodContainer) -> list[JobInfo]:
    _, output = await container.ask("jobs", "--json")
    try:
        return msgspec.convert(json.loads(output), list[JobInfo])
    except (ValueError, msgspec.ValidationError):
        raise StreamError("the list of jobs is cut short, or cannot be read") from None
