"""The process that an exec starts: it inherits from its container, and nothing from the server."""

import re

from streamsrv.conform.assertions import Skip, expect
from streamsrv.conform.check import ONCE, ROBUST, Family
from streamsrv.conform.probe import INPUT, Probe
from streamsrv.protocols.status import Exited

check = Family[Probe]("process", ONCE)


async def _own_and_main(probe: Probe, script: str, pattern: bytes) -> tuple[object, object]:
    """What `pattern` finds in a script's output, in /proc/PID of a command and the main process."""
    if not probe.testbed.main:
        raise Skip("needs to find the container's main process")
    texts = [await probe.run(f"cd /proc/{pid}; {script}") for pid in ("$$", probe.testbed.main.pid)]
    own, main = (re.findall(pattern, text, re.MULTILINE) for text in texts)
    return own, main


@check(ROBUST)
async def descriptors(probe: Probe) -> None:
    """A command inherits no descriptor but 0, 1 and 2."""
    command = await probe.auxiliary.exec_program("ls", "/proc/self/fd")
    await command.exits(stdout=b"0\n1\n2\n3\n")  # the last is the folder that ls reads


@check(ROBUST)
async def signals(probe: Probe) -> None:
    """A command starts with no signal blocked, and with SIGHUP, SIGINT and SIGPIPE not ignored."""
    argv = ["grep", "-e", "^SigBlk", "-e", "^SigIgn", "/proc/self/status"]
    command = await probe.auxiliary.exec_program(*argv)
    if await command.result() == Exited(1):
        raise Skip("needs a /proc that shows signal masks, as gVisor's does not")
    await command.exits()
    blocked, ignored = (int(mask, 16) for mask in command.stdout.split()[1::2])
    expect("the blocked and the ignored", (blocked, ignored & 0x1003), (0, 0))


@check(ROBUST)
async def privileges(probe: Probe) -> None:
    """A command has the main process's user, capabilities and seccomp mode."""
    pattern = rb"^(?:Uid|Gid|CapEff|CapBnd|NoNewPrivs|Seccomp):.*"
    expect("the privileges", *await _own_and_main(probe, "cat status", pattern))


@check(ROBUST)
async def cgroup(probe: Probe) -> None:
    """A command is in the container's cgroup, and so under its resource limits."""
    expect("the cgroups", *await _own_and_main(probe, "cat cgroup", rb".+"))


@check(ROBUST)
async def namespaces(probe: Probe) -> None:
    """A command is in all of the main process's namespaces."""
    # gVisor gives a user namespace another number in each process.
    script = "cat uid_map; for name in cgroup ipc mnt net pid uts; do readlink ns/$name; done"
    expect("the namespaces", *await _own_and_main(probe, script, rb".+"))


@check(ROBUST)
async def environment(probe: Probe) -> None:
    """A command has the container's PATH and HOSTNAME."""
    script = r"tr '\0' '\n' <environ | sort"
    expect("the variables", *await _own_and_main(probe, script, rb"^(?:PATH|HOSTNAME)=.*"))


@check(ROBUST)
async def limits(probe: Probe) -> None:
    """A command has the main process's limit on open files, not the server's."""
    expect(
        "the limits", *await _own_and_main(probe, "cat limits", rb"^Max open files +(\w+) +(\w+)")
    )


@check(ROBUST)
async def reopens_its_streams(probe: Probe) -> None:
    """A command can open /dev/stdin, /dev/stdout and /dev/stderr."""
    script = "head -n 1 /dev/stdin >/dev/stdout && echo err >/dev/stderr"
    command = await probe.auxiliary.exec(script, stdio=INPUT)
    command.send(b"in\n")
    await command.exits(stdout=b"in\n", stderr=b"err\n")
