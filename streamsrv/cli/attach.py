"""`streamsrv attach`"""

import re
from dataclasses import replace

import click

from streamsrv.client.podclient import PodClient, containers
from streamsrv.common.detachkeys import DEFAULT_DETACH_KEYS
from streamsrv.protocols.remotecommand import TerminalSize
from . import console
from .clusterflags import client_options
from .interactive import choose_stdio, interact, stream_options
from .target import choose_container, client_command, container_option, pod_argument


def _parse_keys(ctx: click.Context, param: click.Parameter, text: str | None) -> bytes | None:
    if text is None:
        return None
    sequence = bytearray()
    for key in text.split(",") if text else []:
        if re.fullmatch(r"ctrl-[a-z@\[\\\]^_]", key.lower()):
            sequence.append(ord(key[-1]) & 0x1F)
        elif len(key) == 1 and key.isascii():
            sequence.append(ord(key))
        else:
            raise click.BadParameter(f"{key!r} is neither one character nor such as ctrl-p")
    return bytes(sequence)


@client_command(
    "attach",
    "streamsrv attach demo",
    "streamsrv attach -it shell",
    "streamsrv attach -it shell --detach-keys ctrl-a,d",
)
@pod_argument
@container_option
@stream_options
@click.option(
    "--detach-keys",
    metavar="KEYS",
    callback=_parse_keys,
    help="Keys that detach and leave the container running. Default with a TTY: ctrl-p,ctrl-q.",
)
@client_options
def command(
    client: PodClient,
    target: str,
    container: str | None,
    stdin: bool,
    tty: bool,
    quiet: bool,
    detach_keys: bytes | None,
) -> None:
    """Attach to the main process of a running container."""
    note = (lambda text: None) if quiet else console.note

    async def work() -> int | None:
        place = await choose_container(client, target, container, quiet=quiet)
        name, spec = place.name, {"stdin": True, "tty": tty}  # if the user may not get the pod
        for found in containers(await client.pod(place.pod)):
            if found["name"] == name:
                spec = {"stdin": False, "tty": False} | found
        has_tty = spec["tty"]
        if stdin and not spec["stdin"]:
            note(f"Ignoring -i: the container {name} does not have stdin: true")
        if tty and not has_tty:
            note(f"Unable to use a TTY - container {name} did not allocate one")
        stdio = choose_stdio(stdin=stdin and spec["stdin"], tty=has_tty, quiet=quiet or not tty)
        if size := stdio.size:
            # Send a wrong size first: the change to the real one makes the program redraw.
            stdio = replace(stdio, size=TerminalSize(size.width + 1, size.height))
        keys = DEFAULT_DETACH_KEYS if detach_keys is None and stdio.tty else detach_keys or b""
        async with place.command(None, stdio) as process:
            if stdio.tty:
                note("If you don't see a command prompt, try pressing enter.")
            code = await interact(process, stdio, keys)
        if code is None:
            note(f"Detached from {place.pod}.")
        return code

    console.run(work)
