"""Finding the kubelet that runs on this machine, and what it knows its cluster by."""

import os
import re
import socket
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from streamsrv.common.documents import load_documents
from streamsrv.common.errors import ConfigError
from streamsrv.common.values import socket_path
from streamsrv.server.unix.children import process_ids

_DEFAULT_ENDPOINT = "unix:///run/containerd/containerd.sock"


@dataclass(frozen=True)
class Kubelet:
    """A kubelet's kubeconfig, and the name of its node."""

    kubeconfig: Path
    node: str


def find_kubelet(endpoints: Collection[str]) -> Kubelet | None:
    """The running kubelet that has a cluster, and whose runtime is in `endpoints`. This blocks."""
    sockets = {os.path.realpath(socket_path(endpoint)) for endpoint in endpoints}
    for pid in process_ids():
        # The process may exit meanwhile, or may be hidden from us.
        with suppress(OSError, ConfigError):
            # Paths through this descriptor cannot lead to a later process with the same pid.
            descriptor = os.open(f"/proc/{pid}", os.O_PATH)
            try:
                process = Path(f"/proc/self/fd/{descriptor}")
                if _is_kubelet(process) and (kubelet := _inspect(process, sockets)):
                    return kubelet
            finally:
                os.close(descriptor)
    return None


def _is_kubelet(process: Path) -> bool:
    """Anyone can give a program that name, and a kubeconfig can name a command for us to run.

    So the process must also have our own user, and must not be in a container.
    """
    if not (process / "exe").readlink().name.startswith("kubelet"):
        return False
    uids = re.findall(rb"(?m)^Uid:(.*)", (process / "status").read_bytes())[0].split()
    is_our_user = all(int(uid) == os.geteuid() for uid in uids)
    return is_our_user and all(
        (process / "ns" / kind).samefile(f"/proc/self/ns/{kind}") for kind in ("user", "mnt")
    )


def _inspect(process: Path, sockets: Collection[str]) -> Kubelet | None:
    flags = _flags(os.fsdecode((process / "cmdline").read_bytes()).split("\0"))
    folder = (process / "cwd").readlink()
    endpoint = flags.get("container-runtime-endpoint") or _configured_endpoint(flags, folder)
    if not flags.get("kubeconfig") or os.path.realpath(socket_path(endpoint)) not in sockets:
        return None
    node = flags.get("hostname-override") or socket.gethostname()
    return Kubelet(folder / flags["kubeconfig"], node.strip().lower())


def _flags(words: Sequence[str]) -> dict[str, str]:
    """The last value of each `--name=value` or `--name value`."""
    flags = {}
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if word.startswith("--"):
            name, equals, value = word.removeprefix("--").partition("=")
            flags[name.replace("_", "-")] = value if equals else following
    return flags


def _configured_endpoint(flags: dict[str, str], folder: Path) -> str:
    """Drop-in files are applied over the main one, in the order of their names."""
    paths = [folder / flags["config"]] if flags.get("config") else []
    if flags.get("config-dir"):
        paths += sorted((folder / flags["config-dir"]).rglob("*.conf"))
    endpoint = _DEFAULT_ENDPOINT
    for path in paths:
        match load_documents(path.read_bytes()):
            case [{"containerRuntimeEndpoint": str(named)}, *_] if named:
                endpoint = named
    return endpoint
