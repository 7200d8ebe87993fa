"""What a check is, and the decorator that declares one."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Generic, Literal, TypeVar

from streamsrv.wire.remote.upgrade import Transport

Level = Literal["required", "robust"]
Transports = Sequence[Transport]
Subject = TypeVar("Subject")  # what a body is given: a `Probe` of a server, or a client's `Trial`
Body = Callable[[Subject], Awaitable[None]]

REQUIRED: Level = "required"  # a specification or the stock peers demand it; see `Check.ground`
ROBUST: Level = "robust"  # things work without it, but users meet hangs, leaks or lost data
SPDY: Transports = ("spdy",)
WEBSOCKET: Transports = ("websocket",)
ONCE = SPDY  # for a check that is not about a transport, and does not use the one that it is given

# Values for `Check.waits`
MAY_HANG = 1  # common servers hang on the check, so it must not take an active check's slot
CREATION_TIMEOUT = 30  # how long Kubernetes waits for a client to open its SPDY streams
OVER_A_MINUTE = 62  # past a streaming URL's lifetime, and the idle timeout that proxies come with


@dataclass(frozen=True)
class Check(Generic[Subject]):
    """One statement about a server or a client, and the function that tests it."""

    name: str
    statement: str
    level: Level
    ground: str  # why it is required: sections of specifications, and Go functions of Kubernetes
    body: Body[Subject]
    over: Transports  # it must hold on each of these that the server offers
    waits: float = 0  # seconds that it may spend idle, which are added to its timeout
    exclusive: bool = False  # it uses what the whole container shares, so these run one at a time
    cell: tuple[str, str] | None = None  # its row and column in the report's version matrix

    def matches(self, pattern: str) -> bool:
        """A pattern is a glob (`*.eof`), or a prefix that ends before a dot (`tty`)."""
        return fnmatchcase(self.name, pattern) or self.name.startswith(f"{pattern}.")


@dataclass
class Family(Generic[Subject]):
    """A decorator that collects the checks of one subject in `checks`, at import time.

    A check is named after the family and its function, and the function's docstring is its
    statement. `over` and `exclusive` apply to every check, though a check may set its own.
    """

    name: str
    over: Transports = (*SPDY, *WEBSOCKET)
    exclusive: bool = False
    checks: list[Check[Subject]] = field(default_factory=list)

    def __call__(
        self,
        level: Level,
        ground: str = "",
        *,
        over: Transports = (),
        waits: float = 0,
        exclusive: bool | None = None,
    ) -> Callable[[Body[Subject]], Body[Subject]]:
        def add(body: Body[Subject]) -> Body[Subject]:
            name = f"{self.name}.{body.__name__.strip('_').replace('_', '-')}"
            statement, transports = body.__doc__ or "", over or self.over
            is_exclusive = self.exclusive if exclusive is None else exclusive
            check = Check(name, statement, level, ground, body, transports, waits, is_exclusive)
            self.checks.append(check)
            return body

        return add
