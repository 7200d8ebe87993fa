"""Finding the kubelet that runs on this machine, and what it was started with."""

import os
import re
import socket
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from streamsrv.common.documents import load_documents
from streamsrv.common.errors import ConfigError
from streamsrv.common.values import socket_path
from streamsrv.server.unix.children import process_ids

ENDPOINT_FLAG = "container-runtime-endpoint"
_DEFAULT_ENDPOINT = "unix:///run/containerd/containerd.sock"


class EndpointSetting(NamedTuple):
    """One place that names a kubelet's runtime: a file, or else a flag or the default."""

    endpoint: str
    file: Path | None = None


@dataclass(frozen=True)
class Kubelet:
    """A running kubelet. `flags` has the values of each flag, in order, and `folder` is its cwd."""

    pid: int
    flags: dict[str, list[str]]
    folder: Path

    @property
    def node(self) -> str:
        return (self._last("hostname-override") or socket.gethostname()).strip().lower()

    def path(self, flag: str) -> Path | None:
        return self.folder / value if (value := self._last(flag)) else None

    def endpoint_settings(self) -> list[EndpointSetting]:
        """By its files as they are now. The last one counts. This blocks."""
        main, drop_ins = self.path("config"), self.path("config-dir")
        files = [*([main] if main else []), *sorted(drop_ins.rglob("*.conf") if drop_ins else [])]
        settings = [EndpointSetting(_DEFAULT_ENDPOINT)]
        for file in files:
            try:
                documents = load_documents(file.read_bytes())
            except ConfigError as error:
                raise ConfigError(f"{file}: {error}") from None
            match documents:
                case [{"containerRuntimeEndpoint": str(endpoint)}, *_] if endpoint:
                    settings.append(EndpointSetting(endpoint, file))
        return settings + [EndpointSetting(value) for value in self.flags.get(ENDPOINT_FLAG, [])]

    def _last(self, flag: str) -> str:
        return self.flags.get(flag, [""])[-1]


def find_kubelet(endpoints: Collection[str]) -> Kubelet | None:
    """The running kubelet that has a cluster, and whose runtime is in `endpoints`. This blocks."""
    sockets = {os.path.realpath(socket_path(endpoint)) for endpoint in endpoints}
    for kubelet in running_kubelets():
        with suppress(OSError, ConfigError):
            endpoint = kubelet.endpoint_settings()[-1].endpoint
            if kubelet.path("kubeconfig") and os.path.realpath(socket_path(endpoint)) in sockets:
                return kubelet
    return None


def running_kubelets() -> Iterator[Kubelet]:
    for pid in process_ids():
        kubelet = None
        with suppress(OSError):  # the process may exit meanwhile, or may be hidden from us
            # Paths through this descriptor cannot lead to a later process with the same pid.
            descriptor = os.open(f"/proc/{pid}", os.O_PATH)
            try:
                kubelet = _inspect(pid, Path(f"/proc/self/fd/{descriptor}"))
            finally:
                os.close(descriptor)
        if kubelet:
            yield kubelet


def _inspect(pid: int, process: Path) -> Kubelet | None:
    program = (process / "exe").readlink()
    if not program.name.startswith(("kubelet", "k3s")) or not _is_trusted(process):
        return None
    words = os.fsdecode((process / "cmdline").read_bytes()).split("\0")
    folder = (process / "cwd").readlink()
    if program.name.startswith("kubelet"):
        return Kubelet(pid, _flags(words), folder)
    # k3s has the kubelet inside it, and hides its own flags. It runs from DATA-DIR/data/HASH/bin.
    if len(program.parents) < 4 or " ".join(words).split()[1:2] not in (["server"], ["agent"]):
        return None
    agent = program.parents[3] / "agent"
    flags = {"kubeconfig": [str(agent / "kubelet.kubeconfig")]}
    if (drop_ins := agent / "etc/kubelet.conf.d").is_dir():
        flags["config-dir"] = [str(drop_ins)]
    return Kubelet(pid, flags, folder)


def _is_trusted(process: Path) -> bool:
    """Anyone can give a program that name, and a kubeconfig can name a command for us to run.

    So the process must also have our own user, and must not be in a container.
    """
    uids = re.findall(rb"(?m)^Uid:(.*)", (process / "status").read_bytes())[0].split()
    is_our_user = all(int(uid) == os.geteuid() for uid in uids)
    return is_our_user and all(
        (process / "ns" / kind).samefile(f"/proc/self/ns/{kind}") for kind in ("user", "mnt")
    )


def _flags(words: Sequence[str]) -> dict[str, list[str]]:
    """Each `--name=value` and `--name value`."""
    flags: dict[str, list[str]] = {}
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if word.startswith("--"):
            name, equals, value = word.removeprefix("--").partition("=")
            flags.setdefault(name.replace("_", "-"), []).append(value if equals else following)
    return flags
