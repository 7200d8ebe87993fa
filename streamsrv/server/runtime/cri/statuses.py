"""Fetching many statuses, so that one call that fails or hangs does not hold up the others."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

import trio

from streamsrv.common.errors import StreamError
from streamsrv.common.pauses import Pauses
from streamsrv.protocols import grpc
from .rpc import RpcError

logger = logging.getLogger(__name__)

# Fetches and stores one item's status. Its argument is whether to ask for a verbose one.
StatusCall = Callable[[bool], Awaitable[None]]

_MAX_CONCURRENT = 16
_FIRST_WAIT, _RETRY_WAIT = 1, 0.1  # for any answer, after which the remaining calls count as hung
_SLOWER_THAN_LISTS = 10  # a runtime that is slow to list gets that many times longer
_FIRST_BACKOFF, _MAX_BACKOFF = 1, 30
_HUNG = "the runtime does not answer when asked for its status"
_NOT_FOUND = "the runtime cannot find its status"


@dataclass
class _StatusFailure:
    """An item whose verbose status has failed, and when to ask for it again."""

    error: str = ""
    retry_at: float = 0
    pauses: Pauses = field(default_factory=lambda: Pauses(_FIRST_BACKOFF, _MAX_BACKOFF))
    plain_hung: bool = False


class StatusFetcher:
    """Remembers which items fail, between the refreshes of the `Inventory` that owns it."""

    def __init__(self) -> None:
        self._failures: dict[str, _StatusFailure] = {}

    async def fetch(
        self, calls: Mapping[str, StatusCall], list_time: float
    ) -> dict[str, str | None]:
        """Make the calls, given by id. `list_time` is how long the runtime took to list the items.

        Return why each item still lacks its verbose status, or None for one that no longer exists.
        """
        now = trio.current_time()
        failures = self._failures = {i: self._failures[i] for i in self._failures.keys() & calls}
        new = [i for i in calls if i not in failures]
        due = [i for i, failure in failures.items() if failure.retry_at <= now]
        wait = max(_FIRST_WAIT if new else _RETRY_WAIT, _SLOWER_THAN_LISTS * list_time)
        results = await _call_all(calls, new + due, True, wait)
        failed = {i: error for i, error in results.items() if error}
        # The plain status, which is all that the kubelet asks for, may work all the same.
        ask_plain = [i for i in failed if i not in failures or not failures[i].plain_hung]
        plain = await _call_all(calls, ask_plain, False, wait)
        gone = {i for i, error in plain.items() if error == _NOT_FOUND}
        for item_id in (results.keys() - failed.keys()) | gone:
            failures.pop(item_id, None)
        for item_id in failed.keys() - gone:
            if item_id not in failures:
                logger.warning("cannot get the status of %s: %s", item_id, failed[item_id])
            failure = failures.setdefault(item_id, _StatusFailure())
            failure.error = failed[item_id]
            failure.retry_at = trio.current_time() + failure.pauses.take()
            failure.plain_hung |= plain.get(item_id) == _HUNG
        untried = dict.fromkeys(set(new) - results.keys(), _HUNG)
        return {**untried, **{i: f.error for i, f in failures.items()}, **dict.fromkeys(gone)}


async def _call_all(
    calls: Mapping[str, StatusCall], ids: list[str], verbose: bool, wait: float
) -> dict[str, str]:
    """The error of each call that was begun, which is empty if it succeeded.

    It gives up when no call has ended for `wait` seconds.
    """
    results: dict[str, str] = {}
    queue = iter(ids)  # shared by the tasks

    async def work() -> None:
        for item_id in queue:
            results[item_id] = _HUNG
            try:
                await calls[item_id](verbose)
                results[item_id] = ""
            except (StreamError, OSError) as error:
                is_gone = isinstance(error, RpcError) and error.code == grpc.Code.NOT_FOUND
                results[item_id] = _NOT_FOUND if is_gone else str(error)
            nursery.cancel_scope.relative_deadline = wait

    if ids:
        async with trio.open_nursery() as nursery:
            nursery.cancel_scope.relative_deadline = wait
            for _ in range(min(len(ids), _MAX_CONCURRENT)):
                nursery.start_soon(work)
    return results
