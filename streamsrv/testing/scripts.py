"""What a test tells `FakeCluster` to answer, and what the cluster tells the test it was asked."""

import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from streamsrv.client.output import Result
from streamsrv.common.options import ExecOptions


@dataclass
class Call:
    """An exec, an attach or a forwarded connection. `stdin` is what has arrived so far."""

    namespace: str
    pod: str
    container: str
    command: list[str]
    stdin: bytes = b""
    options: ExecOptions = field(default_factory=ExecOptions)
    kind: Literal["exec", "attach", "forward"] = "exec"
    port: int | None = None
    tty: bool = field(default=False, compare=False)


CommandFunction = Callable[[Call], Result | bytes | str | None]
PortFunction = Callable[[socket.socket], None]


@dataclass(frozen=True)
class Script:
    """How to answer a call. A `command`, `pod` or `container` of None matches any."""

    kind: Literal["exec", "attach", "forward"]
    pod: str | None
    result: Result
    drop: bool
    delay: float
    command: list[str] | None = None
    container: str | None = None
    port: int | None = None
    wait_for_stdin: bool = False
    function: CommandFunction | None = None
    port_function: PortFunction | None = None

    def fits(self, call: Call) -> bool:
        return (
            (self.kind, self.port) == (call.kind, call.port)
            and self.command in (None, call.command)
            and self.pod in (None, call.pod)
            and self.container in (None, call.container)
        )
