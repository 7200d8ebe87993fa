"""A bare runtime: its one-time URLs, its streaming calls, and containers that stop."""

from dataclasses import replace

import trio

from streamsrv.conform.assertions import Failure, expect, require, show
from streamsrv.conform.check import MAY_HANG, ONCE, OVER_A_MINUTE, REQUIRED, ROBUST, Family
from streamsrv.conform.probe import INPUT, OUTPUT, Probe
from streamsrv.conform.probedcommand import ProbedCommand
from streamsrv.conform.target import Location, Operation, Target
from streamsrv.conform.upgrades import noop, request_upgrade
from streamsrv.protocols.remotecommand import V4, Stdio
from streamsrv.protocols.status import Exited
from streamsrv.server.runtime.cri.rpc import RpcError

check = Family[Probe]("cri")

_ABSENT = "0" * 64
_CONSUME = "streaming.requestCache.Consume"
_VALIDATE = "streaming.validateExecRequest"


async def _url(probe: Probe, *words: str) -> Location:
    """A new URL for an exec that echoes `words`."""
    return await probe.sandbox.streaming_url(probe.target.command(["echo", *words], OUTPUT))


async def _expect_not_found(probe: Probe, url: Location) -> None:
    (await request_upgrade(probe, V4, where=url)).expect_status(404)


async def _expect_no_url(probe: Probe, operation: Operation) -> None:
    try:
        await probe.sandbox.streaming_url(operation)
    except RpcError:
        return
    raise Failure("a gRPC error", "a URL")


async def _container(probe: Probe, script: str, **stdio: bool) -> Target:
    """Start a container for this check alone."""
    container_id = await probe.sandbox.start_container("sh", "-c", script, **stdio)
    return replace(probe.target, container=container_id)


async def _attach_and_echo(probe: Probe, target: Target, line: bytes) -> ProbedCommand:
    command = await probe.start(target.command(None, INPUT))
    await command.echoes(line)
    return command


@check(REQUIRED, _CONSUME)
async def url_used_twice(probe: Probe) -> None:
    """A streaming URL works once, and is a 404 after that."""
    url = await _url(probe, "once")
    await (await probe.start(url)).exits(stdout=b"once\n")
    await _expect_not_found(probe, url)


@check(REQUIRED, _CONSUME, over=ONCE, waits=OVER_A_MINUTE)
async def url_expired(probe: Probe) -> None:
    """A URL that was not used within a minute is a 404."""
    url = await _url(probe)
    await trio.sleep(OVER_A_MINUTE)
    await _expect_not_found(probe, url)


@check(REQUIRED, "streaming.requestCache.Insert", over=ONCE, waits=45)
async def url_waits(probe: Probe) -> None:
    """A URL still works after 45 s."""
    url = await _url(probe, "late")
    await trio.sleep(45)
    await (await probe.start(url)).exits(stdout=b"late\n")


@check(REQUIRED, _CONSUME, over=ONCE)
async def url_unknown(probe: Probe) -> None:
    """A URL with a token that was never handed out is a 404."""
    endpoint, path = await _url(probe)
    other = "y" if path.endswith("x") else "x"
    await _expect_not_found(probe, Location(endpoint, path[:-1] + other))


@check(REQUIRED, "streaming.server.serveAttach", over=ONCE)
async def url_of_another_kind(probe: Probe) -> None:
    """An exec's token does not open an attach."""
    endpoint, path = await _url(probe)
    await _expect_not_found(probe, Location(endpoint, path.replace("/exec/", "/attach/")))


@check(REQUIRED, "streaming.server.serveExec")
async def url_ignores_query(probe: Probe) -> None:
    """A query, which the kubelet may pass on, cannot change a URL's command."""
    endpoint, path = await _url(probe, "meant")
    command = await probe.start(Location(endpoint, f"{path}?command=false&tty=1"))
    await command.exits(stdout=b"meant\n")


@check(REQUIRED, "streaming.requestCache.Insert", over=ONCE)
async def urls_in_any_order(probe: Probe) -> None:
    """Several URLs may be outstanding, and each runs its own command."""
    urls = {word: await _url(probe, word) for word in ("one", "two", "three")}
    for word, url in reversed(urls.items()):
        await (await probe.start(url)).exits(stdout=f"{word}\n".encode())


@check(REQUIRED, "streaming.requestCache.uniqueToken", over=ONCE)
async def url_unguessable(probe: Probe) -> None:
    """A URL's token, which is its only credential, is random."""
    tokens = [(await _url(probe)).path.rpartition("/")[2] for _ in range(4)]
    varying = sum(len(set(column)) > 1 for column in zip(*tokens, strict=False))
    require(varying >= 6, "random tokens", show(tokens))


@check(REQUIRED, "streaming.server.GetExec", over=ONCE)
async def url_alone_runs_nothing(probe: Probe) -> None:
    """Asking for a URL does not start the command."""
    mark = f"{probe.testbed.mark}-unused"
    await probe.sandbox.streaming_url(
        probe.target.command(["sh", "-c", "sleep 9; :", mark], OUTPUT)
    )
    script = 'sleep 1; cat /proc/[0-9]*/cmdline 2>/dev/null | grep -c "$1-unuse[d]"; :'
    expect("a count of processes of", await probe.run(script, probe.testbed.mark), b"0\n")


@check(REQUIRED, _VALIDATE, over=ONCE)
async def no_streams(probe: Probe) -> None:
    """An Exec that asks for no stream gets no URL."""
    await _expect_no_url(probe, replace(noop(probe), stdio=Stdio(stdout=False, stderr=False)))


@check(REQUIRED, _VALIDATE, over=ONCE)
async def terminal_with_stderr(probe: Probe) -> None:
    """An Exec that asks for both a terminal and stderr gets no URL."""
    await _expect_no_url(probe, replace(noop(probe), stdio=Stdio(stdin=True, tty=True)))


@check(REQUIRED, "server.criService.Exec; server.criService.Attach", over=ONCE)
async def unknown_container(probe: Probe) -> None:
    """An Exec or Attach for a container that does not exist gets no URL."""
    for argv in (["true"], None):
        await _expect_no_url(probe, replace(probe.target, container=_ABSENT).command(argv, OUTPUT))


@check(ROBUST, over=ONCE)
async def unknown_sandbox(probe: Probe) -> None:
    """A PortForward for a sandbox that does not exist gets no URL."""
    await _expect_no_url(probe, replace(probe.target, pod=_ABSENT).forward())


@check(REQUIRED, "server.criService.ExecSync", over=ONCE)
async def exec_sync(probe: Probe) -> None:
    """ExecSync, which probes use, returns both outputs and the exit code."""
    argv = ["sh", "-c", "echo out; echo err >&2; exit 3"]
    done = await probe.sandbox.exec_sync(probe.target.container, argv)
    expect("the response", (done.stdout, done.stderr, done.exit_code), (b"out\n", b"err\n", 3))


@check(ROBUST, over=ONCE, waits=MAY_HANG)
async def container_stops_under_exec(probe: Probe) -> None:
    """A command whose container is stopped ends its session, and not with success."""
    target = await _container(probe, "exec sleep 200")
    command = await probe.start(target.command(["sh", "-c", "echo up; exec sleep 200"], OUTPUT))
    await command.line()
    await probe.sandbox.kill_container(target.container)
    require(await command.result() != Exited(0), "a failure or an exit code", "success")


@check(REQUIRED, "io.ContainerIO.Attach", over=ONCE, waits=MAY_HANG)
async def attach_ends_with_container(probe: Probe) -> None:
    """An attach ends when its container exits."""
    target = await _container(probe, 'read -r word; echo "$word"; read -r _', stdin=True)
    command = await _attach_and_echo(probe, target, b"up\n")
    command.send(b"\n")
    await command.exits(stdout=b"up\n")


@check(REQUIRED, "io.ContainerIO.Attach", over=ONCE, waits=MAY_HANG)
async def stdin_once(probe: Probe) -> None:
    """With `stdin_once`, the end of an attach's stdin is EOF for the container."""
    target = await _container(probe, "cat; echo after; exec sleep 200", stdin=True, stdin_once=True)
    command = await _attach_and_echo(probe, target, b"up\n")
    command.close_stdin()
    await command.outputs(b"up\nafter\n")


@check(REQUIRED, "io.ContainerIO.Attach", over=ONCE, waits=MAY_HANG)
async def stdin_kept(probe: Probe) -> None:
    """Without `stdin_once`, the container's stdin stays open for the next client."""
    target = await _container(probe, "exec cat", stdin=True)
    first = await _attach_and_echo(probe, target, b"first\n")
    first.close_stdin()
    await first.connection.read_for(0.5)
    first.connection.drop()
    await _attach_and_echo(probe, target, b"second\n")
