"""An ssh session's command or terminal, as an exec."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

import asyncssh

from streamsrv import aio
from streamsrv.client.asynciobridge import inside
from streamsrv.client.container import PodContainer
from streamsrv.client.output import PodProcess, open_pod_process
from streamsrv.client.starting import choose_start
from streamsrv.common.errors import StreamError
from streamsrv.common.options import ExecOptions
from streamsrv.protocols.remotecommand import Stdio, TerminalSize

Session = asyncssh.SSHServerProcess[bytes]

_READ_SIZE = 256 * 1024
# It is no login shell, since a profile would replace the image's PATH. Without a terminal the first
# shell stays and holds the outputs, since containerd ends the input once `cat > file` closes one.
_SHELL = """
[ -x "$SHELL" ] || SHELL=$(command -v bash || command -v sh)
export SHELL
[ ! -t 0 ] || exec "$SHELL" "$@"
exec 8>&2 2>/dev/null
(exec "$SHELL" "$@" 2>&8 8>&-)
exit
"""


@asynccontextmanager
async def open_exec(
    container: PodContainer, argv: Sequence[str], stdio: Stdio, options: ExecOptions
) -> AsyncIterator[aio.Process]:
    @asynccontextmanager
    async def opening() -> AsyncIterator[PodProcess]:
        chosen = await choose_start(container, argv, stdio, options, None, None, lambda text: None)
        async with open_pod_process(chosen) as process:
            yield process

    async with inside(opening()) as entered:
        yield aio.Process(*entered)


async def run_command(container: PodContainer, session: Session) -> None:
    """A session that ends with no exit status makes ssh exit with 255."""
    running = asyncio.ensure_future(_run(container, session))
    closed = asyncio.ensure_future(session.wait_closed())
    try:
        await asyncio.wait([running, closed], return_when=asyncio.FIRST_COMPLETED)
        if running.done():
            session.exit(running.result())
    except (StreamError, OSError) as error:
        with suppress(OSError):
            ending = "\r\n" if session.term_type else "\n"
            session.stderr.write(f"streamsrv: {error}{ending}".encode(errors="replace"))
        session.close()
    finally:
        closed.cancel()
        running.cancel()
        await asyncio.wait([running])


async def _run(container: PodContainer, session: Session) -> int:
    if session.subsystem:
        raise StreamError(f"there is no subsystem {session.subsystem}")
    env, stdio = dict(session.env), Stdio(stdin=True)
    if session.term_type is not None:
        env["TERM"] = session.term_type or "dumb"
        stdio = Stdio(stdin=True, stderr=False, tty=True, size=_size(*session.term_size[:2]))
    words = [] if session.command is None else ["-c", session.command]
    argv = ["sh", "-c", _SHELL, "sh", *words]
    async with open_exec(container, argv, stdio, ExecOptions(env=env)) as process:
        pairs = (process.stdout, session.stdout), (process.stderr, session.stderr)
        copying = [asyncio.ensure_future(_copy(*pair)) for pair in pairs]
        feeding = asyncio.ensure_future(_feed(session, process))
        try:
            for result in await asyncio.gather(*copying, return_exceptions=True):
                if result:
                    raise result
            return await process.wait()
        finally:
            feeding.cancel()


async def _copy(output: aio.Output | None, writer: asyncssh.SSHWriter[bytes]) -> None:
    while output and (data := await output.receive_some()):
        writer.write(data)
        await writer.drain()


async def _feed(session: Session, process: aio.Process) -> None:
    assert process.stdin
    with suppress(StreamError, asyncssh.Error, OSError):  # `_run` finds out what has happened
        while True:
            try:
                if not (data := await session.stdin.read(_READ_SIZE)):
                    break
                await process.stdin.send_all(data)
            except asyncssh.TerminalSizeChanged as change:
                if size := _size(change.width, change.height):
                    await process.resize(size)
            except (asyncssh.SignalReceived, asyncssh.BreakReceived):
                pass  # Kubernetes' protocols have neither
        # A closed channel reads as EOF too. A terminal has no EOF, and sshd leaves it open.
        if not session.is_closing() and session.term_type is None:
            await process.stdin.aclose()


def _size(width: int, height: int) -> TerminalSize | None:
    return TerminalSize(width, height) if 0 < width < 2**16 and 0 < height < 2**16 else None
