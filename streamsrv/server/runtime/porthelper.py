"""Port-forward into a sandbox with a network stack of its own, such as gVisor's or Kata's.

Nothing in such a pod's network namespace leads to its loopback. So a helper in one of its
containers makes each connection, and copies it to and from its own stdin and stdout.

`runsc port-forward` works on only some of gVisor's networks, and ends both directions at the first
EOF.
"""

import signal
import socket
import struct
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Self

import trio

from streamsrv.common.errors import StreamError, Unsupported
from streamsrv.common.options import ExecOptions
from streamsrv.common.process import Process
from streamsrv.protocols import status
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.server.runtime.network import Network
from streamsrv.server.runtime.oci.container import OciContainer
from streamsrv.server.runtime.oci.gvisor import TOOLBOX_FOLDER
from streamsrv.server.runtime.oci.launcher import Launcher
from streamsrv.server.runtime.oci.syscallprogram import Call
from streamsrv.server.runtime.toolbox import Toolbox
from streamsrv.server.unix.network import CONNECT_TIMEOUT
from streamsrv.wire.remote.conversation import OutputHead, converse, read_line

# Runs the script $1 with a connection to the port $2 as its stdin and stdout, and the helper's own
# as descriptors 3 and 4. The other arguments are the addresses to try. bash and nc exit with 1 if
# they cannot connect. nc's own copying would take a reset for an end, and can deadlock.
_CONNECT = r"""
copy=$1 port=$2
shift 2
exec 3<&0 4>&1
command -v dd >/dev/null || exit 127
if command -v bash >/dev/null; then
  connect() { bash -c 'exec <>"/dev/tcp/$1/$2" >&0 || exit; eval "$3"' sh "$1" "$port" "$copy"; }
else
  connect() { busybox nc "$1" "$port" -e sh -c "$copy"; }
fi
for address; do
  connect "$address"
  code=$?
  [ $code = 1 ] || exit $code
done
command -v bash >/dev/null || busybox nc --help 2>&1 | busybox grep -q -e '-e PROG' || exit 127
exit 1
"""
# It exits at the end of the download, with 0 unless that was a reset. The upload may go on.
_COPY = r"""
trap 'broken=yes' USR1
if reset_on_close; then echo half-closes; else echo connected; fi >&4
{ exec 3<&- 4>&-; if dd bs=64k; then half_close; else kill -USR1 $$; fi; } <&3 &
dd bs=64k >&4 && [ -z "$broken" ] || exit 100
"""
# A shell cannot do these two things to the socket (here descriptor 7). perl can, if it is there.
# In gVisor, the helper is given a program for each.
_BY_PERL = r"""
exec 2>/dev/null 7<&0
reset_on_close() { perl -e 'setsockopt STDIN, 1, 13, pack "ii", 1, 0 or die' <&7; }
half_close() { perl -e 'setsockopt STDIN, 1, 13, pack "ii", 0, 0; shutdown STDIN, 1' <&7; }
"""
_BY_PROGRAMS = r"""
exec 2>/dev/null 7<&0
reset_on_close() { /proc/self/fd/5; }
half_close() { /proc/self/fd/6; }
"""
_LINGER = "setsockopt", 7, socket.SOL_SOCKET, socket.SO_LINGER
_PROGRAMS: dict[int, list[Call]] = {
    5: [(*_LINGER, struct.pack("ii", 1, 0), 8)],
    6: [(*_LINGER, struct.pack("ii", 0, 0), 8), ("shutdown", 7, socket.SHUT_WR)],
}
_STDIO = Stdio(stdin=True)
_LACKS_PROGRAMS = (126, 127)
_MAX_PER_POD = 128  # each helper costs the node a process or a connection to the runtime
_LAST_REPLY_TIMEOUT = 2


@dataclass(frozen=True)
class HelperHost:
    """A container that might run the helper. `exec` must give a process that takes signals."""

    exec: Callable[[Sequence[str], Stdio], AbstractAsyncContextManager[Process]]
    socket_functions: str = _BY_PERL
    takes_toolbox: bool = False  # whether one would help, if the server and the pod allowed it

    @classmethod
    def direct(cls, launcher: Launcher, container: OciContainer, toolbox: Toolbox | None) -> Self:
        """With a toolbox the helper uses nothing else, and so is the same in every image."""
        options = ExecOptions()
        if toolbox and container.has_own_dev:
            options = ExecOptions(toolbox=True, env={"PATH": TOOLBOX_FOLDER})
        exec = partial(launcher.exec, container, options=options, programs=_PROGRAMS)
        return cls(partial(exec, toolbox=toolbox), _BY_PROGRAMS, takes_toolbox=not toolbox)


class PortHelpers:
    """Runs helpers, and counts them for each pod. A runtime owns it."""

    def __init__(self) -> None:
        self._open = Counter[str]()

    @asynccontextmanager
    async def dial(
        self, pod_id: str, hosts: Sequence[HelperHost], port: int, addresses: Sequence[str]
    ) -> AsyncIterator[trio.abc.HalfCloseableStream]:
        """Try `addresses` in turn, through the first of `hosts` that has the programs."""
        if self._open[pod_id] >= _MAX_PER_POD:
            raise OSError(f"a sandbox takes at most {_MAX_PER_POD} forwarded connections at once")
        self._open[pod_id] += 1
        try:
            for host in hosts:
                async with AsyncExitStack() as stack:
                    if stream := await _connect(stack, host, port, addresses):
                        yield stream
                        return
        finally:
            self._open -= Counter([pod_id])  # which also drops a count of 0
        needs = "sh and dd, with bash or busybox, in one of its containers"
        if any(host.takes_toolbox for host in hosts):
            needs += ", or else the toolbox of streamsrv serve --toolbox"
        raise Unsupported(f"port-forward into this pod's sandbox needs {needs}")


@dataclass(frozen=True)
class SandboxNetwork(Network):
    """A sandboxed container's network, in which a helper looks each host up and connects."""

    helpers: PortHelpers
    pod_id: str
    helper_host: HelperHost

    def connect(
        self, host: str, port: int
    ) -> AbstractAsyncContextManager[trio.abc.HalfCloseableStream]:
        return self.helpers.dial(self.pod_id, [self.helper_host], port, [host])


async def _connect(
    stack: AsyncExitStack, host: HelperHost, port: int, addresses: Sequence[str]
) -> "_HelperStream | None":
    """None if the container lacks the programs. `stack` owns the result."""
    command = ["sh", "-c", _CONNECT, "sh", host.socket_functions + _COPY, str(port), *addresses]
    try:
        process = await stack.enter_async_context(host.exec(command, _STDIO))
    except StreamError as error:
        if isinstance(error, Unsupported) or status.shell_code(str(error)) in _LACKS_PROGRAMS:
            return None
        raise
    stream = await stack.enter_async_context(_HelperStream(process))
    tried, errors = f"tried {', '.join(addresses)} in the sandbox", OutputHead()
    with trio.move_on_after(CONNECT_TIMEOUT):
        if greeting := await read_line(process):
            stream.can_half_close = greeting == "half-closes"
            return stream
        code = await converse(process, None, errors.add, errors.add)
        stream.has_ended = stream.sent_eof = True
        if code in _LACKS_PROGRAMS:
            return None
        why = errors.lines[0].rpartition(": ")[2] if errors.lines else f"sh exited with {code}"
        raise ConnectionError(f"{why} ({tried})")
    raise TimeoutError(f"no answer within {CONNECT_TIMEOUT} s ({tried})")


class _HelperStream(trio.abc.HalfCloseableStream):
    """A connection that a helper holds. A close before both sides have ended kills the helper."""

    def __init__(self, helper: Process) -> None:
        assert helper.stdin and helper.stdout
        self.can_half_close = False
        self.has_ended = False
        self.sent_eof = False
        self._helper = helper
        self._stdin, self._stdout = helper.stdin, helper.stdout
        self._receiving = trio.CancelScope()

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self._stdin.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await self._stdin.wait_send_all_might_not_block()

    async def send_eof(self) -> None:
        self.sent_eof = True
        self._limit_silence()
        await self._stdin.aclose()

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        with trio.CancelScope() as self._receiving:
            self._limit_silence()
            if data := await self._stdout.receive_some(max_bytes):
                return data
            with suppress(StreamError):
                self.has_ended = await self._helper.wait() == 0
            if self.has_ended:
                return b""
            raise trio.BrokenResourceError("the connection was reset, or its container has stopped")
        raise trio.BrokenResourceError("closed after its client, since the pod cannot be told EOF")

    async def aclose(self) -> None:
        if not (self.has_ended and self.sent_eof):
            self._helper.send_signal(signal.SIGKILL)
        await trio.lowlevel.checkpoint()

    def _limit_silence(self) -> None:
        if self.sent_eof and not self.can_half_close:
            self._receiving.deadline = trio.current_time() + _LAST_REPLY_TIMEOUT
