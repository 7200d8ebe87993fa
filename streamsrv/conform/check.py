"""What a check is, and the decorator that declares one."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ..client.upgrade import Transport
from .probe import Probe

Level = Literal["required", "robust"]
Transports = Sequence[Transport]
Body = Callable[[Probe], Awaitable[None]]

REQUIRED: Level = "required"  # the protocol or the stock clients depend on it
ROBUST: Level = "robust"  # a server works without it, but its users meet hangs, leaks or lost data
SPDY: Transports = ("spdy",)
WEBSOCKET: Transports = ("websocket",)

# Values for `Check.waits`
MAY_HANG = 1  # common servers hang on the check, so it must not take an active check's slot
CREATION_TIMEOUT = 30  # how long Kubernetes waits for a client to open its SPDY streams


@dataclass(frozen=True)
class Check:
    """One statement about a server, and the function that tests it."""

    name: str
    statement: str
    level: Level
    body: Body
    over: Transports  # it must hold on each of these that the server offers
    waits: float = 0  # seconds that it may spend idle, which are added to its timeout
    exclusive: bool = False  # it uses what the whole container shares, so these run one at a time
    cell: tuple[str, str] | None = None  # its row and column in the report's version matrix


@dataclass
class Family:
    """A decorator that collects the checks of one module in `checks`, at import time.

    A check is named after the family and its function, and the function's docstring is its
    statement. `over` and `exclusive` apply to every check, though a check may set its own.
    """

    name: str
    over: Transports = (*SPDY, *WEBSOCKET)
    exclusive: bool = False
    checks: list[Check] = field(default_factory=list)

    def __call__(
        self, level: Level, *, over: Transports = (), waits: float = 0, exclusive: bool = False
    ) -> Callable[[Body], Body]:
        def add(body: Body) -> Body:
            name = f"{self.name}.{body.__name__.strip('_').replace('_', '-')}"
            statement, transports = body.__doc__ or "", over or self.over
            is_exclusive = exclusive or self.exclusive
            check = Check(name, statement, level, body, transports, waits, is_exclusive)
            self.checks.append(check)
            return body

        return add
