"""`streamsrv ssh-config`"""

from pathlib import Path

import click

from .clusterflags import handoff_option, kubeconfig_option
from .params import FOLDER
from .ssh import ssh_options
from .target import client_command


@client_command("ssh-config", "streamsrv ssh-config >> ~/.ssh/config")
@kubeconfig_option
@click.option("--context", help="The kubeconfig context. Default: the current one at each login.")
@click.option("-n", "--namespace", help="The namespace of POD.pod. Default: that of the context.")
@click.option("--state-dir", type=FOLDER, help="Use the local server that has this folder.")
@handoff_option
def command(handoff: bool, **flags: str | Path | None) -> None:
    """Print a block for ~/.ssh/config.

    ssh, scp and sftp then reach POD.pod and POD.NAMESPACE.pod, with no sshd, keys or prompt.
    CONTAINER@POD.pod chooses a container.
    """
    arguments = [
        f"--{name.replace('_', '-')}={value.absolute() if isinstance(value, Path) else value}"
        for name, value in flags.items()
        if value
    ]
    arguments += ["--handoff"] if handoff else []
    lines = [f"  {name} {value}" for name, value in ssh_options([*arguments, "--"], "'%h'")]
    click.echo("\n".join(["", "Host *.pod", *lines]))
