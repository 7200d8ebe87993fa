"""Running commands in OCI containers, with the program that made each: runc, crun or runsc."""

import shutil
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from weakref import WeakValueDictionary

import trio

from streamsrv.common.options import ExecOptions, as_flags
from streamsrv.common.process import Process
from streamsrv.protocols.remotecommand import Stdio
from streamsrv.server.runtime.toolbox import Toolbox
from streamsrv.server.unix.children import as_subreaper, reset_inherited_signals
from .container import OciContainer, check_text
from .plan import Plan
from .reaper import Reaper
from .runc import RuncStarter
from .runsc import RunscStarter
from .scratch import make_scratch
from .syscallprogram import Call

# Starting a command spends the container's CPU quota, so a limit for the whole node would let one
# slow container hold up all others. In a container with `cpu: 10m`, a start takes about a second.
_STARTS_PER_CONTAINER = 8


class Launcher:
    """Starts commands in OCI containers, and reaps them.

    A runtime owns one, and may call `exec` only while `run` is running. During that time the whole
    server process is a subreaper, and the launcher also reaps dead children that it did not start.
    It records its commands in `scratch`. If that is None, `run` makes and removes a folder itself.
    """

    def __init__(self, scratch: Path | None = None) -> None:
        self._given_scratch = scratch
        self._slots = WeakValueDictionary[str, trio.Semaphore]()  # by container id

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        reset_inherited_signals()
        with as_subreaper(), _scratch_folder(self._given_scratch) as scratch:
            async with trio.open_nursery() as nursery:
                self._reaper = reaper = Reaper(nursery)
                self._runc, self._runsc = (
                    RuncStarter(scratch, reaper),
                    RunscStarter(scratch, reaper),
                )
                nursery.start_soon(self._runc.run)
                nursery.start_soon(reaper.fail_execs_in_stopped_containers)
                task_status.started()
                await reaper.reap_orphans()

    @asynccontextmanager
    async def exec(
        self,
        container: OciContainer,
        command: Sequence[str],
        stdio: Stdio,
        options: ExecOptions = ExecOptions(),  # noqa: B008  # it is frozen
        toolbox: Toolbox | None = None,
        programs: Mapping[int, Sequence[Call]] | None = None,
    ) -> AsyncIterator[Process]:
        """`toolbox` is used if the options ask for it, or if the container lacks the program.

        In a sandbox, the command also gets a descriptor of each of `programs`, by its number.
        """
        check_text([*command, *as_flags(options)])
        plan = Plan(container, command, stdio)
        plan.programs = programs or {}
        if toolbox and not (options.toolbox or plan.can_stand_in(toolbox)):
            toolbox = None
        starter = self._runsc if container.sandbox else self._runc
        async with AsyncExitStack() as stack:
            async with self._slots.setdefault(container.id, trio.Semaphore(_STARTS_PER_CONTAINER)):
                with self._reaper.starting():
                    process = await starter.start(stack, plan, options, toolbox)
            yield process


@contextmanager
def _scratch_folder(given: Path | None) -> Iterator[Path]:
    scratch = given or make_scratch()
    try:
        yield scratch
    finally:
        if not given:
            shutil.rmtree(scratch, ignore_errors=True)
