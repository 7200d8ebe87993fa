"""Taking over a server that was installed by hand, with a virtual environment and a unit."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from streamsrv.common.errors import StreamError
from streamsrv.common.values import DEFAULT_RUNTIME_ENDPOINT, socket_path
from streamsrv.server.cluster.kubelet import EndpointSetting
from . import systemd
from .paths import HOME, OWN_FLAGS, SERVICE, UNITS
from .transaction import Files

_KUBELET_DROP_IN = "50-streamsrv.conf"
_VENV = "bin", "include", "lib", "lib64", "share", ".gitignore", "pyvenv.cfg"


@dataclass(frozen=True)
class ManualServer:
    """The command line of such a server: its values of `OWN_FLAGS`, and its other flags."""

    own: dict[str, str]
    flags: list[str]

    @classmethod
    def of(cls, command: list[str]) -> "ManualServer":
        own, flags, words = {}, [], iter(command[command.index("serve") + 1 :])
        for word in words:
            name, equals, value = word.partition("=")
            if name in OWN_FLAGS:
                own[name] = value if equals else next(words, "")
            else:
                flags.append(word)
        return cls(own, flags)

    def is_named_by(self, setting: EndpointSetting) -> bool:
        relay = self.own.get("--cri-listen")
        return bool(relay) and socket_path(relay or "") == socket_path(setting.endpoint)

    @property
    def runtime_endpoint(self) -> str:
        return self.own.get("--runtime-endpoint", DEFAULT_RUNTIME_ENDPOINT)

    def kubelet_changes(self, setting: EndpointSetting) -> Files:
        """Take the server out of the kubelet's own files, so that `uninstall` leaves them right."""
        if not setting.file:
            raise StreamError(
                f"a flag points the kubelet at {setting.endpoint}; "
                f"point it at {self.runtime_endpoint} first"
            )
        if setting.file.name == _KUBELET_DROP_IN:
            return {setting.file: None}
        old, new = setting.endpoint.encode(), self.runtime_endpoint.encode()
        return {setting.file: setting.file.read_bytes().replace(old, new)}


def find_manual_server() -> ManualServer | None:
    if not (UNITS / SERVICE).exists():
        return None
    pid = systemd.show(SERVICE, "MainPID")
    command = [] if pid == "0" else Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[:-1]
    if b"serve" not in command:
        raise StreamError(
            f"{SERVICE} was installed by hand, and is not running; start or remove it"
        )
    return ManualServer.of([os.fsdecode(word) for word in command])


def drop_in_changes() -> Files:
    """The service's drop-ins stay, but must not start another program or set other flags."""
    texts = {path: path.read_text() for path in (UNITS / f"{SERVICE}.d").glob("*.conf")}
    return {
        path: systemd.without_exec_start(text).encode()
        for path, text in texts.items()
        if systemd.exec_start(text) is not None
    }


def remove_virtual_environment() -> None:
    if (HOME / "pyvenv.cfg").exists():
        for path in (HOME / name for name in _VENV):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
