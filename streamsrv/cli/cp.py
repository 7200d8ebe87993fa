"""`streamsrv cp`"""

import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import trio

from streamsrv.client.cp.copier import Copier
from streamsrv.client.cp.packing import size_of
from streamsrv.client.cuts import Retries
from streamsrv.client.podclient import PodClient
from . import console
from .clusterflags import client_options, handoff_option
from .target import choose_container, client_command, container_option

_REDRAW_INTERVAL = 0.1
_CLEAR_LINE = "\r\x1b[K"
_STDIN = ("-", "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0")
_STDOUT = ("-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")


class _RemotePath(NamedTuple):
    """A parsed `[NAMESPACE/]POD:PATH` argument. `namespace` is empty if it was not given."""

    namespace: str
    pod: str
    path: str


def _parse_remote(text: str) -> _RemotePath | None:
    where, colon, path = text.partition(":")
    if (
        not colon
        or text.startswith(("/", "."))
        or where.count("/") > 1
        or os.path.splitdrive(text)[0]
    ):
        return None
    namespace, _, pod = where.rpartition("/")
    return _RemotePath(namespace, pod, path)


class _Progress:
    """The progress line of one copy, redrawn in place on stderr if that is a terminal.

    The copying thread calls `add` and `warn`. Once it has ended, the command calls `finish` on
    success, and `clear` in any case.
    """

    def __init__(self, *, wanted: bool) -> None:
        self.total = 0
        self.shown = wanted and os.isatty(2)
        self._done = 0
        self._began = time.monotonic()
        self._drawn_at = 0.0

    def add(self, size: int) -> None:
        self._done += size
        if time.monotonic() - self._drawn_at > _REDRAW_INTERVAL:
            self._drawn_at = time.monotonic()
            share = f"{min(99, 100 * self._done // self.total):3}%  " if self.total else ""
            self._draw(share + self._amount())

    def warn(self, text: str) -> None:
        self.clear()
        console.note(f"warning: {text}")

    def clear(self) -> None:
        self._draw("")

    def finish(self) -> None:
        self._draw(f"100%  {self._amount()}\n")

    def _amount(self) -> str:
        rate = self._done / (time.monotonic() - self._began)
        return f"{self._done / 1e6:,.1f} MB  {rate / 1e6:,.1f} MB/s"

    def _draw(self, line: str) -> None:
        if self.shown:
            with suppress(OSError):
                os.write(2, (_CLEAR_LINE + line).encode())


@client_command(
    "cp",
    "streamsrv cp notes.txt demo:/tmp/",
    "streamsrv cp a.conf b.conf demo:/etc/app/",
    "streamsrv cp 'demo:/reports/*.xml' .",
    "streamsrv cp ./site shop/web:/srv -c nginx",
    "streamsrv cp --keep-going demo:/var/log ./logs",
    "streamsrv cp --retries 5 db:/backup/shop.dump .",
    "streamsrv cp demo:/proc/meminfo - | grep Free",
)
@click.argument(
    "sources", metavar="SOURCE...", nargs=-1, required=True, type=click.Path(readable=False)
)
@click.argument("target", type=click.Path(readable=False))
@container_option
@click.option("--no-preserve", is_flag=True, help="Do not keep owners and modes in the container.")
@click.option(
    "--keep-going", is_flag=True, help="Copy what can be read, list the rest, and exit with 1."
)
@click.option(
    "--retries", type=int, default=0, help="Go on after up to this many cuts; -1 for any number."
)
@handoff_option
@client_options
def command(
    client: PodClient,
    sources: tuple[str, ...],
    target: str,
    container: str | None,
    no_preserve: bool,
    keep_going: bool,
    retries: int,
) -> None:
    """Copy files or folders to or from a container.

    Either TARGET or each SOURCE is [NAMESPACE/]POD:PATH. The other side may be - for stdin or
    stdout. A SOURCE that does not exist as it is written may be a pattern. The container needs tar,
    sh and the usual file tools. The target is not changed until the whole copy has arrived.
    """
    remote_target, remote_sources = _parse_remote(target), [*map(_parse_remote, sources)]
    remotes = [remote_target] if remote_target else [*filter(None, remote_sources)]
    if any(remote_sources) if remote_target else not all(remote_sources):
        raise click.UsageError(
            "exactly one side must be POD:PATH; put ./ before a local name that has a colon"
        )
    if len({remote[:2] for remote in remotes}) > 1:
        raise click.UsageError("all sources must be in one pod")
    namespace, pod, path = remotes[0]
    paths = list(sources) if remote_target else [remote.path for remote in remotes]
    if not all(paths if remote_target else [*paths, target]):
        raise click.UsageError("a path is empty; write . for the current folder")
    client.namespace = namespace or client.namespace
    is_stream = any(map(_is_input_stream, sources)) if remote_target else target in _STDOUT
    if is_stream and len(sources) > 1:
        raise click.UsageError("stdin, stdout or a pipe can only be one file")
    if retries and is_stream and remote_target:
        raise click.UsageError("--retries cannot read stdin or a pipe twice; save it to a file")
    progress = _Progress(wanted=not (is_stream and os.isatty(0 if remote_target else 1)))

    async def send_input(stream: trio.abc.SendStream) -> None:
        if sources[0] not in _STDIN:
            await console.replace_stdin(sources[0])
        while data := await console.read_stdin():
            await stream.send_all(data)
            progress.add(len(data))

    async def work() -> None:
        left = Retries(retries, progress.warn)
        place = await left.run(partial(choose_container, client, pod, container))
        copier = Copier(place.command, progress.warn, progress.add, keep_going, left)
        try:
            if remote_target and is_stream:
                await copier.upload_stream(send_input, path)
            elif remote_target:
                progress.total = sum(map(size_of, paths)) if progress.shown else 0
                await copier.upload(paths, path, preserve=not no_preserve)
            elif is_stream:
                await copier.download_stream(path, console.write_stdout)
            else:
                await copier.download(paths, target)
            progress.finish()
        finally:
            progress.clear()

    console.run(work)


def _is_input_stream(source: str) -> bool:
    """Whether it is stdin, or a pipe such as that of `<(command)`."""
    return source in _STDIN or Path(source).is_fifo()
