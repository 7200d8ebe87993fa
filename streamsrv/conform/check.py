"""What a check is, and the ways in which one ends."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from ..client.upgrade import Transport

if TYPE_CHECKING:
    from .probe import Probe

Level = Literal["required", "robust"]
Body = Callable[["Probe"], Awaitable[None]]

REQUIRED: Level = "required"  # by the protocol, or by the stock clients
ROBUST: Level = "robust"  # a server can do without, and its users will suffer
SPDY: Sequence[Transport] = ("spdy",)
WEBSOCKET: Sequence[Transport] = ("websocket",)
BOTH = (*SPDY, *WEBSOCKET)

MAY_HANG = 1  # `waits` for a check that common servers hang on, so that it holds up no other

_SHOWN = 100


class Failure(Exception):
    def __init__(self, expected: str, seen: str) -> None:
        super().__init__(f"expected {expected}; saw {seen}")
        self.expected = expected
        self.seen = seen


class Skip(Exception):
    """The server declines what the check needs, or the pod cannot give it."""


@dataclass(frozen=True)
class Check:
    name: str
    statement: str
    level: Level
    body: Body
    over: Sequence[Transport]  # it must hold on each of these that the server offers
    waits: float = 0  # seconds that it may spend idle, on top of the usual deadline
    console: bool = False  # it writes to the container's own output, so such checks take turns
    cell: tuple[str, str] | None = None  # its row and column in the matrix


class Family:
    """A decorator that gathers checks. The function gives the name, its docstring the statement."""

    def __init__(self, name: str, over: Sequence[Transport] = BOTH, console: bool = False) -> None:
        self.checks: list[Check] = []
        self._name = name
        self._over = over
        self._console = console

    def __call__(
        self, level: Level, *, over: Sequence[Transport] = (), waits: float = 0
    ) -> Callable[[Body], Body]:
        def add(body: Body) -> Body:
            name = f"{self._name}.{body.__name__.strip('_').replace('_', '-')}"
            statement = body.__doc__ or ""
            transports = over or self._over
            self.checks.append(
                Check(name, statement, level, body, transports, waits, self._console)
            )
            return body

        return add


def show(value: object) -> str:
    """A value for a report: short, and with nothing in it that a terminal would act on."""
    if isinstance(value, bytes | bytearray):
        more = f"... ({len(value)} bytes)" if len(value) > _SHOWN else ""
        return repr(bytes(value[:_SHOWN]))[1:] + more
    text = repr(value)
    return text if len(text) <= 3 * _SHOWN else f"{text[: 3 * _SHOWN]}..."


def require(holds: object, expected: str, seen: str) -> None:
    if not holds:
        raise Failure(expected, seen)


def expect(what: str, seen: object, expected: object) -> None:
    if seen == expected:
        return
    if isinstance(seen, bytes | bytearray) and isinstance(expected, bytes):
        if len(expected) > _SHOWN:
            how = "cut short" if expected.startswith(seen) else "altered"
            raise Failure(f"{what} of {len(expected)} bytes", f"{len(seen)} bytes, {how}")
    raise Failure(f"{what} {show(expected)}", show(seen))
