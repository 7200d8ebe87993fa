"""`streamsrv sessions`"""

import json
import os
import shlex
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial, wraps
from pathlib import Path
from typing import Any

import click
import msgspec

from streamsrv.client.lines import split_lines
from streamsrv.client.offers import OfferPolicy
from streamsrv.client.podclient import PodClient
from streamsrv.common.errors import ConfigError, NotFound, StreamError
from streamsrv.common.values import parse_duration
from streamsrv.oversight.cluster import ClusterQuery
from streamsrv.oversight.playing import LiveView, Player
from streamsrv.oversight.query import GREETING, NOT_HERE, SessionQuery
from streamsrv.wire.kubeconfig.loading import load_kubeconfig
from streamsrv.wire.remote.kubeapi import Json
from . import console
from .clusterflags import kubeconfig_option
from .params import FOLDER, KubectlGroup
from .target import client_command

Write = Callable[[bytes], Awaitable[None]]
# Passes the answer to `Write`. Returns whether every node has answered.
Ask = Callable[[SessionQuery, Write], Awaitable[bool]]

_COMMAND_WIDTH = 80
_json_option = click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")


@click.group("sessions", cls=KubectlGroup)
def command() -> None:
    """List, watch, end, search and replay the sessions of one server, or of every node."""


def _subcommand(name: str, *examples: str) -> Callable[[Callable[..., Awaitable[bool]]], None]:
    """Declare a subcommand, which gets an `Ask` and returns whether its answer is whole."""

    def declare(function: Callable[..., Awaitable[bool]]) -> None:
        @client_command(name, *(f"streamsrv sessions {name} {each}" for each in examples))
        @click.option("--state-dir", type=FOLDER, help="Ask the server here that has this folder.")
        @click.option(
            "-n",
            "--namespace",
            default="streamsrv",
            show_default=True,
            help="The chart's namespace.",
        )
        @kubeconfig_option
        @click.option("--context", help="The kubeconfig context. Default: the current one.")
        @wraps(function)
        def run(**params: Any) -> None:
            ask = _asking(*map(params.pop, ("state_dir", "namespace", "kubeconfig", "context")))

            async def work() -> int:
                try:
                    return 0 if await function(ask, **params) else 1
                except NotFound as error:  # which would get advice about a pod's name
                    raise StreamError(str(error)) from None

            console.run(work, until_interrupted=name in ("watch", "replay"))

        command.add_command(run)

    return declare


def _asking(
    state_dir: Path | None, namespace: str, kubeconfig: Path | None, context: str | None
) -> Ask:
    if not state_dir:
        client = PodClient(load_kubeconfig(kubeconfig, context), namespace, OfferPolicy("auto"))
        return partial(_ask_cluster, client)
    if kubeconfig or context:
        raise ConfigError("use either --kubeconfig and --context, or --state-dir")
    return partial(_ask_local, state_dir)


async def _ask_local(state_dir: Path, query: SessionQuery, write: Write) -> bool:
    from streamsrv.oversight.local import ask_server  # late, since it needs Linux
    from streamsrv.server.control.admin import in_state_dir

    await ask_server(in_state_dir(state_dir), query, write)
    return True


async def _ask_cluster(client: PodClient, query: SessionQuery, write: Write) -> bool:
    asking = ClusterQuery(client, query, write)
    try:
        await asking.run()
    finally:
        for node, why in sorted(asking.silent.items()):
            console.notice(f"the node {node} has not answered: {why}")
    return not asking.silent


@_subcommand("list", "", "--state-dir /var/lib/streamsrv --json")
@_json_option
async def list_(ask: Ask, as_json: bool) -> bool:
    """List the open sessions and running jobs."""
    sessions, is_whole = await _gather(ask, SessionQuery("list"))
    sessions.sort(key=lambda session: session["started"])
    if as_json:
        await _show(json.dumps(sessions, indent=2) + "\n")
    elif sessions:
        rows = [["ID", "USER", "NODE", "POD", "AGE", "IN", "OUT", "COMMAND"]]
        for each in sessions:
            sizes = str(each["bytes_in"]), str(each["bytes_out"])
            rows.append(
                [
                    each["id"],
                    _who(each),
                    each["node"],
                    _pod(each),
                    _age(each["age"]),
                    *sizes,
                    _what(each),
                ]
            )
        await _show("".join(f"{line}\n" for line in console.table(rows)))
    elif is_whole:
        console.note("No sessions are open.")
    return is_whole


@_subcommand("kill", "ID", "--user alice")
@click.argument("session_id", metavar="[ID]", default="")
@click.option("--user", default="", help="End all sessions and jobs that may be this user's.")
async def kill(ask: Ask, session_id: str, user: str) -> bool:
    """End a session or a job, or all of a user's, and tell their clients why."""
    if bool(session_id) == bool(user):
        raise ConfigError("name either an ID or a --user")
    sessions, is_whole = await _gather(ask, SessionQuery("kill", session_id, user))
    for each in sessions:
        await _show(console.one_line(f"ended {each['id']} of {_who(each)} in {_pod(each)}") + "\n")
    if is_whole and not sessions:
        console.note(f"{user} has no open sessions.")
    return is_whole


@_subcommand("watch", "ID")
@click.argument("session_id", metavar="ID")
async def watch(ask: Ask, session_id: str) -> bool:
    """Follow the output of a session or a job, from now until its end."""
    view = LiveView(_show)
    await ask(SessionQuery("watch", _checked(session_id)), view.write)
    await view.finish()
    return True


@_subcommand("replay", "ID", "ID --speed 4", "ID --text | less")
@click.argument("session_id", metavar="ID")
@click.option("--text", is_flag=True, help="Print it as lines, as when stdout is no terminal.")
@click.option("--speed", type=click.FloatRange(0, min_open=True), default=1, help="Default: 1.")
async def replay(ask: Ask, session_id: str, text: bool, speed: float) -> bool:
    """Play a recording, without its escape sequences."""
    player = Player(_show, speed if os.isatty(1) and not text else None)
    await ask(SessionQuery("replay", _checked(session_id)), player.write)
    await player.finish()
    return True


def _since(text: str) -> float:
    with suppress(ValueError):
        return max(0, time.time() - parse_duration(text))
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError:
        raise ValueError(
            f"{text!r} is neither a duration such as 24h nor a time such as 2030-01-31T08:00Z"
        ) from None


@_subcommand("search", "--user alice --since 24h", "--pod shop/db-0 --text 'DROP TABLE'")
@click.option("--user", default="", help="Sessions that are, or may be, this user's.")
@click.option("--pod", default="", metavar="[NAMESPACE/]NAME", help="Sessions in this pod.")
@click.option("--since", type=_since, metavar="TIME", help="A duration such as 24h, or a time.")
@click.option("--text", default="", help="Sessions with this in their command or recording.")
@_json_option
async def search(
    ask: Ask, user: str, pod: str, since: float | None, text: str, as_json: bool
) -> bool:
    """Find past sessions in the audit log and the recordings."""
    count = 0

    async def write(lines: bytes) -> None:
        nonlocal count
        found = split_lines(lines)
        if as_json:
            shown = (",\n" if count else "[\n") + b",\n".join(found).decode("ascii", "replace")
        else:
            shown = "".join(map(_as_result, map(json.loads, found)))
        await _show(shown if found else "")
        count += len(found)

    is_whole = await ask(SessionQuery("search", "", user, pod, since or 0, text), write)
    if as_json:
        await _show("\n]\n" if count else "[]\n")
    elif is_whole and not count:
        console.note("No sessions match.")
    return is_whole


@command.command(hidden=True)
@click.option("--cri-listen", required=True)
@click.argument("query")
@click.argument("mark")
def answer(cri_listen: str, query: str, mark: str) -> None:
    """Answer on a node, for the `streamsrv sessions` that has made this exec."""
    from streamsrv.oversight.local import ask_server
    from streamsrv.server.control.admin import beside_relay

    async def work() -> int:
        await console.write_stdout(GREETING)
        try:
            parsed = msgspec.convert(json.loads(query), SessionQuery)
            await ask_server(beside_relay(cri_listen), parsed, console.write_stdout, mark)
        except msgspec.ValidationError as error:
            raise ConfigError(f"its release is too old for this: {error}") from None
        except NotFound:
            return NOT_HERE
        return 0

    console.run(work)


async def _gather(ask: Ask, query: SessionQuery) -> tuple[list[Json], bool]:
    sessions: list[Json] = []

    async def add(lines: bytes) -> None:
        sessions.extend(map(json.loads, split_lines(lines)))

    return sessions, await ask(query, add)


async def _show(text: str) -> None:
    await console.write_stdout(text.encode(errors="replace"))


def _checked(session_id: str) -> str:
    if not session_id:
        raise ConfigError("the ID is empty")
    return session_id


def _as_result(line: Json) -> str:
    code = line.get("exit_code")
    outcome = line.get("outcome") or "-" if code is None else f"exit={code}"
    cells: Sequence[str] = (
        line["time"][:19] + "Z",
        line["id"],
        _who(line),
        _pod(line),
        outcome,
        _what(line),
    )
    return "  ".join(map(console.one_line, cells)) + "\n"


def _who(session: Json) -> str:
    return "|".join(session.get("candidates") or [session["user"]])


def _pod(session: Json) -> str:
    return f"{session['namespace']}/{session['pod']}"


def _what(session: Json) -> str:
    words = shlex.join([*session.get("command", ()), *map(str, session.get("ports", ()))])
    verb = f"job {session.get('job', '')}" if session["verb"] == "job" else session["verb"]
    text = words if verb == "exec" else f"[{verb.strip()}] {words}"
    return text if len(text) <= _COMMAND_WIDTH else f"{text[:_COMMAND_WIDTH]}..."


def _age(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60}m"
    return f"{minutes}m{rest}s" if minutes else f"{rest}s"
