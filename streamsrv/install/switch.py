"""Pointing a kubelet at streamsrv, by adding one file. None of the kubelet's own files changes.

| The kubelet                                       | Gets                                         |
|---------------------------------------------------|----------------------------------------------|
| Has `--config-dir` and no flag for its endpoint   | A file in that folder                        |
| Is otherwise the program of a systemd service     | A drop-in that adds a flag to its ExecStart  |
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from streamsrv.common.errors import StreamError
from streamsrv.common.values import socket_path
from streamsrv.server.cluster.kubelet import (
    ENDPOINT_FLAG,
    EndpointSetting,
    Kubelet,
    running_kubelets,
)
from streamsrv.server.unix.children import process_stat
from . import systemd
from .paths import RUN, UNITS
from .units import HEADER

_NAME = "zz-streamsrv.conf"  # files apply in the order of their names


@dataclass(frozen=True)
class KubeletService:
    """A running kubelet, and the systemd unit that runs it, itself or through a parent."""

    kubelet: Kubelet
    unit: str
    unit_files: Sequence[Path]

    def own_setting(self) -> EndpointSetting:
        """What names the kubelet's endpoint, apart from the file that `install` adds."""
        settings = self.kubelet.endpoint_settings()
        return [each for each in settings if not _is_ours(each.endpoint)][-1]

    def switch_file(self, link: Path) -> tuple[Path, str]:
        """The path and the text of a file that makes `link` the kubelet's endpoint."""
        drop_ins, endpoint = self.kubelet.path("config-dir"), f"unix://{link}"
        if drop_ins and ENDPOINT_FLAG not in self.kubelet.flags:
            path = drop_ins / _NAME
            last = self.kubelet.endpoint_settings()[-1].file
            if last and last.is_relative_to(drop_ins) and last > path:
                raise StreamError(f"{last} would override the endpoint in {path}")
            return path, (
                f"{HEADER}apiVersion: kubelet.config.k8s.io/v1beta1\n"
                f"kind: KubeletConfiguration\ncontainerRuntimeEndpoint: {endpoint}\n"
            )
        return UNITS / f"{self.unit}.d" / _NAME, (
            f"{HEADER}# It repeats the unit's own ExecStart: after changing that, install again.\n"
            f"[Service]\nExecStart=\nExecStart={self._command()} --{ENDPOINT_FLAG}={endpoint}\n"
        )

    def _command(self) -> str:
        command = ""
        for file in self.unit_files:
            found = systemd.exec_start(file.read_text(errors="surrogateescape"))
            if file.name == _NAME or found is None:
                continue
            if file.name > _NAME and file.suffix == ".conf":
                raise StreamError(f"{file} would override the ExecStart in {_NAME}")
            command = found
        program = command.partition(" ")[0]
        if not os.path.basename(program).startswith("kubelet"):
            has_flag = ENDPOINT_FLAG in self.kubelet.flags
            why = f"the flag --{ENDPOINT_FLAG}" if has_flag else "no --config-dir"
            raise StreamError(
                f"{self.unit} starts the kubelet through {program}, and it has {why}, so its "
                "endpoint cannot be changed by adding a file. k3s and RKE2 must be 1.32 or later"
            )
        return command


def find_kubelet_service() -> KubeletService:
    services, found = systemd.services_by_main_pid(), []
    for kubelet in running_kubelets():
        stat = process_stat(kubelet.pid)
        if unit := services.get(kubelet.pid) or services.get(stat.parent if stat else 0):
            found.append(KubeletService(kubelet, unit, systemd.unit_files(unit)))
    if not found:
        raise StreamError("no kubelet is running as a systemd service, outside a container")
    if len(found) > 1:
        raise StreamError(f"several kubelets are running: {', '.join(s.unit for s in found)}")
    return found[0]


def _is_ours(endpoint: str) -> bool:
    return Path(socket_path(endpoint)).is_relative_to(RUN)
