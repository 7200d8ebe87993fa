"""A held shell against an exec for each command, and SFTP against cp, on the stock cluster."""

import subprocess

from streamsrv import sync
from tests.support.tools import STREAMSRV, TOOLS
from .client import check
from .report import SERVER, Row
from .workloads import MiB, Stopwatch

ECHO = ["echo", "hi"]
FILE = 512 * MiB


def ms_each(run, count):
    with Stopwatch() as watch:
        for _ in range(count):
            check(len(run(ECHO).stdout), 3)
    return watch.seconds * 1e3 / count


def shell(kubeconfig, pod, rounds):
    row = Row("A short command in a held shell", "ms", 10, reference="an exec for each")
    client = sync.Client(kubeconfig)
    with client.shell(pod) as held:
        for _ in range(2 * rounds):
            row.samples[SERVER].append(ms_each(held.run, 150))
            row.samples[row.reference].append(ms_each(lambda argv: client.run(pod, argv), 15))
    return row


def sftp(kubeconfig, pod, folder, rounds):
    ours, config = [*STREAMSRV, f"--kubeconfig={kubeconfig}"], folder / "ssh_config"
    config.write_bytes(subprocess.check_output([*ours, "ssh-config"]))
    (file := folder / "large").write_bytes(bytes(FILE))
    programs = {
        SERVER: ([TOOLS / "recipes/bin/scp", "-F", config], f"{pod}.pod:/tmp/large"),
        "streamsrv cp": ([*ours, "cp"], f"{pod}:/tmp/large"),
    }
    up, down = (
        Row(f"scp, {way}", "MiB/s", 0.5, reference="streamsrv cp") for way in ("up", "down")
    )
    for name, (argv, remote) in [*programs.items()] * min(rounds, 3):
        for row, paths in (up, [file, remote]), (down, [remote, folder / "back"]):
            with Stopwatch() as watch:
                subprocess.run([*argv, *paths], check=True)
            row.samples[name].append(FILE / MiB / watch.seconds)
        check((folder / "back").stat().st_size, FILE)
        (folder / "back").unlink()
        subprocess.run([*ours, "exec", pod, "--", "rm", "/tmp/large"], check=True)
    return up, down
