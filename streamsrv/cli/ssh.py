"""`streamsrv ssh`"""

import asyncio
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import NoReturn

import click

from streamsrv.client.podclient import PodClient
from streamsrv.common.errors import ConfigError, describe
from . import console
from .clusterflags import client_options, handoff_option
from .target import client_command, pod_argument


def ssh_options(proxy_arguments: Sequence[str], host: str) -> list[tuple[str, str]]:
    """What OpenSSH needs to reach `host`, a word for the shell in which it runs a ProxyCommand."""
    if not find_spec("asyncssh"):
        raise ConfigError("ssh needs an extra: pip install 'streamsrv[ssh]'")
    # -P keeps a folder named streamsrv, where ssh is run, from standing in for the package.
    words = [sys.executable, "-P", "-m", "streamsrv", "ssh", "--stdio", *proxy_arguments]
    if not all(word.isprintable() for word in words):
        raise ConfigError("ssh cannot take an argument that has a control character")
    return [
        ("ProxyCommand", f"{shlex.join(words).replace('%', '%%')} {host}".rstrip()),
        ("User", "_"),  # no container has this name
        # Each connection has a new key. It is the kubeconfig that identifies the cluster.
        ("StrictHostKeyChecking", "no"),
        ("UserKnownHostsFile", os.devnull),
        ("LogLevel", "ERROR"),
    ]


@client_command(
    "ssh",
    "streamsrv ssh web",
    "streamsrv ssh -n shop deploy/web -- ls -l",
    "streamsrv ssh web -- -N -L 8080:localhost:80",
)
@pod_argument
@click.argument("arguments", nargs=-1, metavar="[-- [SSH-OPTION]... [COMMAND]...]")
@click.option("-c", "--container", help="The container. Default: the pod's default one.")
@click.option("--stdio", is_flag=True, help="Be the server, on stdin and stdout: a ProxyCommand.")
@handoff_option
@client_options
def command(
    client: PodClient, target: str, arguments: tuple[str, ...], container: str | None, stdio: bool
) -> None:
    """Run OpenSSH's ssh against a pod that has no sshd.

    The server runs in this program, and turns each channel into an exec or a forward. For scp, sftp
    and editors, see ssh-config.
    """
    meta = click.get_current_context().meta
    if stdio:
        _serve(client, target, container)
    if list(arguments) != meta["after_dashes"]:
        raise click.UsageError("put ssh's options and the command after --")
    own = list(meta["before_dashes"])
    own[len(own) - 1 - own[::-1].index(target)] = target if "/" in target else f"pod/{target}"
    options = [f"-o{name}={value}" for name, value in ssh_options(own, "")]
    host = re.sub("[^a-z0-9.-]", "-", target.lower()).lstrip("-") + ".pod"
    # A shared connection is found by its host's name, which says nothing of the cluster.
    argv = ["ssh", "-oControlPath=none", *options, host, *arguments]
    try:
        if os.name == "nt":
            sys.exit(subprocess.call(argv))
        os.execvp("ssh", argv)
    except OSError as error:
        raise ConfigError(f"cannot run OpenSSH's ssh: {describe(error)}") from None


def _serve(client: PodClient, host: str, container: str | None) -> NoReturn:
    from streamsrv.ssh.server import serve

    if hasattr(signal, "SIGHUP"):  # ssh sends it as it exits, which also ends our input
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    asyncio.run(serve(client, host, container, console.notice))
    sys.exit(0)
