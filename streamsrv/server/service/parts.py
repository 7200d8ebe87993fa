"""The parts of a server that can fail by themselves, and trying them again.

| Part    | Without it                                                         |
|---------|--------------------------------------------------------------------|
| state   | No jobs, and no TLS port, since its certificates are kept there    |
| port    | No client connects directly. The kubelet's sessions go on          |
| audit   | Sessions that should be audited or recorded are refused            |
| workers | `--cri-fallback` decides about the kubelet's sessions              |
"""

import logging
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import trio

from streamsrv.common.errors import StreamError
from streamsrv.common.tasks import Notifier
from streamsrv.server.unix.blocking import run_blocking
from .resources import Resources, Server
from .scratch import ScratchRoot
from .state import lock_state

logger = logging.getLogger(__name__)

RETRY_INTERVAL = 2
_PARTS = "state", "port", "audit", "workers"
_UNTRIED = "it has not started yet"


class Given(NamedTuple):
    """Which parts a worker gets when it starts."""

    state_lock: bool
    tls_port: bool


class Parts:
    """Opens the parts of a supervised server, and knows which are down. The supervisor owns it.

    A server that has a relay must stay up for the kubelet, so there a fault is noted. Any other
    server raises it as a `ConfigError`, and does not start.
    """

    def __init__(
        self,
        resources: Resources,
        scratch: ScratchRoot | None,
        state_lock: int | None,
        stack: ExitStack,
    ) -> None:
        """`stack` gets the state folder's lock, unless the caller holds that already."""
        self.faults = dict.fromkeys(_PARTS, _UNTRIED)  # for each part that is down, why
        self.state_lock = state_lock
        self.server: Server | None = None  # once its kubeconfig is written
        self.changed = Notifier()  # when a part has come up, or the workers have changed
        self._is_port_served = False
        self._resources = resources
        self._scratch = scratch
        self._stack = stack
        self._openers: dict[str, Callable[[], Awaitable[None]]] = {
            "audit": resources.open_audit,
            "state": self._open_state,
            "port": self._open_port,
        }
        for part in _PARTS:
            resources.ledger.metrics.part_up.labels(part).set(0)

    @property
    def for_workers(self) -> Given:
        """When this changes, the workers are to be replaced."""
        return Given(self.state_lock is not None, self._resources.tls_listener is not None)

    @property
    def must_stay_up(self) -> bool:
        return bool(self._resources.settings.cri_listen or self.server)

    @property
    def is_settled(self) -> bool:
        """Whether each part has either come up or failed."""
        is_announced = bool(self.server or self.faults)
        return is_announced and _UNTRIED not in self.faults.values()

    def is_untried(self, part: str) -> bool:
        return self.faults.get(part) == _UNTRIED

    async def open(self) -> None:
        """Try each part once."""
        for part, opener in self._openers.items():
            try:
                await opener()
                self.note(part, "")
            except StreamError as error:
                if not self._resources.settings.cri_listen:
                    raise
                self.note(part, str(error))

    async def keep_open(self) -> None:
        while True:
            while not (self._is_any_down() or (self._is_port_served and not self.server)):
                await self.changed.wait()
            await self.open()
            if self._is_any_down():
                await trio.sleep(RETRY_INTERVAL)

    def note_workers_ready(self, given: Given) -> None:
        self._is_port_served = given.tls_port
        self.note("workers", "")

    def note(self, part: str, fault: str) -> None:
        """An empty `fault` means that the part works."""
        self._resources.ledger.metrics.part_up.labels(part).set(not fault)
        known = self.faults.pop(part, "")
        if fault:
            self.faults[part] = fault
        if fault and fault != known:
            logger.error("the part '%s' is down, and will be tried again: %s", part, fault)
        elif known not in ("", _UNTRIED) and not fault:
            logger.info("the part '%s' is up again", part)
        self.changed.notify()

    def _is_any_down(self) -> bool:
        return any(part in self.faults for part in self._openers)

    async def _open_port(self) -> None:
        await self._resources.open_port()
        is_recovering = self.faults.get("port", _UNTRIED) != _UNTRIED
        is_announced = self.server or (self._is_port_served and "state" in self.faults)
        if is_recovering and not is_announced:
            raise StreamError("it is open now, and waits for new workers")

    async def _open_state(self) -> None:
        resources, folder = self._resources, self._resources.settings.state_dir
        if self.state_lock is None:
            locking = partial(self._stack.enter_context, lock_state(folder))
            self.state_lock = await run_blocking(locking, abandon_on_cancel=True)
        if self._scratch:
            await self._scratch.link_from(folder)
        await resources.open_certificates()
        if self._is_port_served and not self.server:
            self.server = await resources.announce()
