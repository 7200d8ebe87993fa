"""What the server expects of every `Runtime`, as a check that an author can run on theirs.

Each rule is a function, whose docstring is quoted in the report when the rule is broken.
"""

import random
import signal
from collections.abc import Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass

import trio

from streamsrv.common.errors import Refused, StreamError, Unsupported
from streamsrv.common.options import ExecOptions
from streamsrv.common.pods import Container, Pod
from streamsrv.common.process import Process
from streamsrv.common.tasks import background
from streamsrv.protocols.remotecommand import Stdio, TerminalSize
from streamsrv.server.runtime.base import Runtime

_TIMEOUT = 30
_BULK = 3 * 1024 * 1024  # more than any pipe holds
_CLOSED_PORT = 1


async def check_runtime(
    runtime: Runtime, pod: str, *, namespace: str = "default", skip: Collection[str] = ()
) -> None:
    """Raise `AssertionError`, naming each rule that `runtime` breaks.

    It calls `runtime.run` itself. The first container of `pod` needs `sh`, `cat` and `stty`,
    and `id` if the runtime honours `ExecOptions.user`.
    `skip` names rules that the runtime does not claim to keep, such as `terminal` or `signals`.
    """
    if unknown := set(skip) - _RULES.keys():
        raise ValueError(f"no such rule: {', '.join(sorted(unknown))}; there are {list(_RULES)}")
    broken = []
    async with background() as nursery:
        await nursery.start(runtime.run)
        subject = await _find(runtime, namespace, pod)
        for name, rule in _RULES.items():
            if name in skip:
                continue
            try:
                with trio.fail_after(_TIMEOUT):
                    await rule(subject)
            except Exception as error:
                broken.append(f"{name}: {rule.__doc__} Seen: {error!r}")
    if broken:
        raise AssertionError("\n".join(broken))


@dataclass(frozen=True)
class _Subject:
    """The runtime under test, and the running container that the rules use."""

    runtime: Runtime
    pod: Pod
    container: Container

    def sh(
        self, script: str, stdio: Stdio, options: ExecOptions | None = None
    ) -> AbstractAsyncContextManager[Process]:
        arguments = self.pod, self.container, ["sh", "-c", script], stdio
        if options:
            return self.runtime.exec_with(*arguments, options)
        return self.runtime.exec(*arguments)

    async def output_with(self, options: ExecOptions, script: str) -> bytes:
        async with self.sh(script, Stdio(stderr=False), options) as process:
            output = bytearray()
            await _gather(process.stdout, output)
            await process.wait()
        return bytes(output)

    async def run(self, *command: str, input: bytes | None = None) -> tuple[int, bytes, bytes]:
        stdio, stdout, stderr = Stdio(stdin=input is not None), bytearray(), bytearray()
        async with self.runtime.exec(self.pod, self.container, command, stdio) as process:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_gather, process.stdout, stdout)
                nursery.start_soon(_gather, process.stderr, stderr)
                if process.stdin and input is not None:
                    await process.stdin.send_all(input)
                    await process.stdin.aclose()
            return await process.wait(), bytes(stdout), bytes(stderr)


async def _find(runtime: Runtime, namespace: str, name: str) -> _Subject:
    for pod in await runtime.pods():
        if (pod.namespace, pod.name) == (namespace, name):
            for container in pod.containers:
                if container.state == "running":
                    return _Subject(runtime, pod, container)
    raise AssertionError(f"pods: {namespace}/{name} is not listed with a running container")


async def _gather(stream: trio.abc.ReceiveStream | None, into: bytearray) -> None:
    while stream and (data := await stream.receive_some(None)):
        into += data


async def _read_until(stream: trio.abc.ReceiveStream | None, text: bytes) -> None:
    seen = b""
    while text not in seen:
        if not (stream and (data := await stream.receive_some(None))):
            raise AssertionError(f"{seen!r} and no {text!r}")
        seen += data


def _expect_mention(name: str, error: StreamError) -> None:
    if name not in str(error):
        raise AssertionError(f"the error {str(error)!r}, which does not name {name}")


def _expect(seen: object, expected: object) -> None:
    if seen != expected:
        raise AssertionError(f"{seen!r:.200} in place of {expected!r:.200}")


async def _pods(subject: _Subject) -> None:
    """A pod is listed once, and keeps its identity."""
    key, listed = (subject.pod.namespace, subject.pod.name), await subject.runtime.pods()
    _expect([pod.uid for pod in listed if (pod.namespace, pod.name) == key], [subject.pod.uid])


async def _output(subject: _Subject) -> None:
    """Stdout and stderr stay apart, and end when the command does."""
    _expect(await subject.run("sh", "-c", "echo out; echo err >&2"), (0, b"out\n", b"err\n"))


async def _exit_code(subject: _Subject) -> None:
    """The exit code is the command's own, or 128+N for signal N."""
    _expect((await subject.run("sh", "-c", "exit 42"))[0], 42)
    _expect((await subject.run("sh", "-c", "kill -9 $$"))[0], 137)


async def _arguments(subject: _Subject) -> None:
    """Arguments reach the command as they are, with no shell in between."""
    words = ["a b", "", "$HOME;*", "--help", "é\n"]
    _, output, _ = await subject.run("sh", "-c", 'printf "%s|" "$@"', "sh", *words)
    _expect(output.decode(), "".join(f"{word}|" for word in words))


async def _stdin(subject: _Subject) -> None:
    """Every byte of stdin arrives, and closing it is EOF."""
    data = random.Random(0).randbytes(_BULK)
    code, output, _ = await subject.run("cat", input=data)
    _expect((code, len(output), output == data), (0, len(data), True))


async def _unwanted_streams(subject: _Subject) -> None:
    """A stream that was not asked for is None, and the command does not wait on it."""
    async with subject.sh("cat; echo err >&2; echo out", Stdio(stderr=False)) as process:
        _expect((process.stdin, process.stderr), (None, None))
        await _read_until(process.stdout, b"out\n")
        _expect(await process.wait(), 0)


async def _missing_program(subject: _Subject) -> None:
    """A program that does not exist is a StreamError that names it."""
    try:
        result = await subject.run("no-such-program")
    except StreamError as error:
        _expect_mention("no-such-program", error)
    else:
        raise AssertionError(f"the outcome {result!r}")


async def _terminal(subject: _Subject) -> None:
    """A terminal has the size asked for, follows a resize, and turns ctrl-C into SIGINT."""
    stdio = Stdio(stdin=True, stderr=False, tty=True, size=TerminalSize(width=132, height=40))
    wait = 'until [ "$(stty size)" = "$size" ]; do :; done; echo "is $size"'
    script = f'stty -echo; for size in "40 132" "50 100"; do {wait}; done; exec cat'
    async with subject.sh(script, stdio) as process:
        await _read_until(process.stdout, b"is 40 132")
        await process.resize(TerminalSize(width=100, height=50))
        await _read_until(process.stdout, b"is 50 100")
        assert process.stdin
        # Wait for `cat` to answer: the shell may swallow a signal that comes just before its exec.
        await process.stdin.send_all(b"ping\n")
        await _read_until(process.stdout, b"ping")
        await process.stdin.send_all(b"\x03")
        _expect(await process.wait(), 128 + signal.SIGINT)


async def _signals(subject: _Subject) -> None:
    """A signal reaches the whole process group."""
    async with subject.sh("(echo ready; exec cat); true", Stdio(stdin=True)) as process:
        await _read_until(process.stdout, b"ready")
        process.send_signal(signal.SIGHUP)
        _expect(await process.wait(), 128 + signal.SIGHUP)
        await _gather(process.stdout, bytearray())  # ends only once `cat` has gone too


async def _workdir(subject: _Subject) -> None:
    """`workdir` is `Unsupported`, or is where the command starts; a missing one is named."""
    with suppress(Unsupported):
        _expect(await subject.output_with(ExecOptions(workdir="/dev"), "pwd"), b"/dev\n")
        try:
            output = await subject.output_with(ExecOptions(workdir="/no-such-folder"), "pwd")
        except StreamError as error:
            _expect_mention("no-such-folder", error)
        else:
            raise AssertionError(f"the output {output!r}")


async def _env(subject: _Subject) -> None:
    """`env` is `Unsupported`, or adds plain text to the container's variables."""
    value = "a=b $(HOME) $HOME\né"
    with suppress(Unsupported):
        options, script = ExecOptions(env={"ADDED": value}), 'printf %s "$ADDED" | cat'
        _expect((await subject.output_with(options, script)).decode(), value)


async def _user(subject: _Subject) -> None:
    """`user` is `Unsupported`, or sets the user and the group; 0 needs `allow_root`."""
    with suppress(Unsupported):
        output = await subject.output_with(ExecOptions(user="4321:8765"), "id -u; id -G")
        _expect(output, b"4321\n8765\n")
        with suppress(Refused):
            output = await subject.output_with(ExecOptions(user="4321:0"), "id")
            raise AssertionError(f"the output {output!r}")


async def _timeout(subject: _Subject) -> None:
    """`timeout` is `Unsupported`, or SIGKILL reaches what is left of the group after SIGTERM."""
    script = "(trap '' TERM; echo ready; exec cat); true"
    with suppress(Unsupported):
        async with subject.sh(script, Stdio(stdin=True), ExecOptions(timeout=_TIMEOUT)) as process:
            await _read_until(process.stdout, b"ready")
            process.send_signal(signal.SIGTERM)
            _expect(await process.wait(), 128 + signal.SIGTERM)
            process.send_signal(signal.SIGKILL)
            await _gather(process.stdout, bytearray())  # ends only once `cat` has gone too


async def _toolbox(subject: _Subject) -> None:
    """`toolbox` is `Unsupported`, or has busybox in the last folder on PATH."""
    with suppress(Unsupported):
        script = '"${PATH##*:}/busybox" echo found'
        _expect(await subject.output_with(ExecOptions(toolbox=True), script), b"found\n")


async def _attach(subject: _Subject) -> None:
    """Attaching is `Unsupported`, or leaves the container running."""
    stdio = Stdio(stderr=False, tty=subject.container.tty)
    with suppress(Unsupported):
        async with subject.runtime.attach(subject.pod, subject.container, stdio) as process:
            _expect(process.stdout is None, False)
    again = await _find(subject.runtime, subject.pod.namespace, subject.pod.name)
    _expect(again.container.id, subject.container.id)


async def _dial(subject: _Subject) -> None:
    """Dialling is `Unsupported`, or an OSError where nothing listens."""
    with suppress(Unsupported, OSError):
        async with subject.runtime.dial(subject.pod, _CLOSED_PORT):
            raise AssertionError(f"a connection to port {_CLOSED_PORT}")


async def _logs(subject: _Subject) -> None:
    """Logs are `Unsupported`, or a running container has a file."""
    with suppress(Unsupported):
        path = await subject.runtime.log_file(subject.pod, subject.container, False)
        _expect(bool(path and path.is_file()) or path, True)


_RULES: dict[str, Callable[[_Subject], Awaitable[None]]] = {
    "pods": _pods,
    "output": _output,
    "exit-code": _exit_code,
    "arguments": _arguments,
    "stdin": _stdin,
    "unwanted-streams": _unwanted_streams,
    "missing-program": _missing_program,
    "terminal": _terminal,
    "signals": _signals,
    "workdir": _workdir,
    "env": _env,
    "user": _user,
    "timeout": _timeout,
    "toolbox": _toolbox,
    "attach": _attach,
    "dial": _dial,
    "logs": _logs,
}
