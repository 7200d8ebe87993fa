"""Working out what `streamsrv install` must change on this host. It changes nothing."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import trio

from streamsrv.common.errors import StreamError
from streamsrv.common.values import socket_path
from streamsrv.server.control import messages
from streamsrv.server.settings import Settings
from . import host, manual
from .bundle import Bundle, own_bundle
from .node import why_not_ready
from .paths import (
    BYPASS_SOCKET,
    BYPASS_UNITS,
    COMMAND,
    CURRENT,
    INSTALLED_RELAY,
    PROGRAM,
    RECORD,
    SERVICE,
    UNITS,
    kubelet_link,
)
from .proof import server_status
from .record import Record, read_record
from .switch import KubeletService, find_kubelet_service
from .transaction import Files, differences
from .units import service_units

# Checks flags of `streamsrv serve`, and gives what they come to
ParseFlags = Callable[[Sequence[str]], Settings]

ENABLING_LINKS = {
    SERVICE: UNITS / "multi-user.target.wants" / SERVICE,
    BYPASS_SOCKET: UNITS / "multi-user.target.wants" / BYPASS_SOCKET,
}


@dataclass(frozen=True, kw_only=True)
class InstallPlan:
    """The differences between this host and what was asked for."""

    bundle: Bundle
    damaged_files: list[Path]
    service: KubeletService
    record: Record
    before: Literal["nothing", "by hand", "installed"]
    old_state_dir: Path
    server_files: Files
    server_action: Literal["start", "restart", "reload"] | None
    kubelet_files: Files  # if there are any, the kubelet is restarted

    def steps(self) -> Iterator[str]:
        if not self.bundle.installed.exists():
            yield f"copy this bundle to {self.bundle.installed}"
        if self.damaged_files:
            yield f"repair {len(self.damaged_files)} of the files in {self.bundle.installed}"
        yield from _describe(self.server_files)
        if self.server_action:
            yield f"{self.server_action} {SERVICE}"
        yield from _describe(self.kubelet_files)
        if self.kubelet_files:
            yield f"restart {self.service.unit}, which ends the sessions that pass through it"


def make_plan(
    flags: Sequence[str] | None, has_bypass: bool | None, parse: ParseFlags
) -> InstallPlan:
    """What is None stays as it is. Raises `StreamError` for a host that it does not understand."""
    bundle, old, service = own_bundle(), read_record(), find_kubelet_service()
    by_hand = None if old else manual.find_manual_server()
    setting, kubelet_files = service.own_setting(), {}
    runtime_endpoint = setting.endpoint
    if by_hand and by_hand.is_named_by(setting):
        runtime_endpoint = by_hand.runtime_endpoint
        kubelet_files = by_hand.kubelet_changes(setting)
    if not old:
        _check_is_healthy(service, runtime_endpoint)
    kubelet_file, text = service.switch_file(kubelet_link(runtime_endpoint))
    is_same_file = bool(old and old.kubelet_file == str(kubelet_file))
    if old and not is_same_file:
        kubelet_files[Path(old.kubelet_file)] = None
    kubelet_files = differences({kubelet_file: text.encode(), **kubelet_files})

    earlier = old or by_hand
    old_flags = earlier.flags if earlier else []
    flags = old_flags if flags is None else flags
    settings = parse(flags)
    record = Record(
        flags=list(flags),
        state_dir=str(settings.state_dir),
        has_bypass=(not old or old.has_bypass) if has_bypass is None else has_bypass,
        runtime_endpoint=runtime_endpoint,
        kubelet_unit=service.unit,
        kubelet_file=str(kubelet_file),
        owns_kubelet_folder=(
            old.owns_kubelet_folder if old and is_same_file else not kubelet_file.parent.exists()
        ),
    )
    units = differences(_unit_files(record, settings.shutdown_grace) | manual.drop_in_changes())
    program = differences({CURRENT: bundle.installed.relative_to(CURRENT.parent)})
    others: Files = {RECORD: record.encode()}
    if not os.path.lexists(COMMAND) and os.access(COMMAND.parent, os.W_OK):
        others[COMMAND] = PROGRAM
    server_files = program | units | differences(others)
    host.check_writable([bundle.installed, *server_files, *kubelet_files])
    damaged_files = bundle.damaged_files()
    is_new_code = bool(program or damaged_files) or not bundle.installed.exists()
    return InstallPlan(
        bundle=bundle,
        damaged_files=damaged_files,
        service=service,
        record=record,
        before="installed" if old else "by hand" if by_hand else "nothing",
        old_state_dir=Path(old.state_dir) if old else parse(old_flags).state_dir,
        server_files=server_files,
        server_action=_server_action(bool(units), is_new_code) if earlier else "start",
        kubelet_files=kubelet_files,
    )


def _check_is_healthy(service: KubeletService, runtime_endpoint: str) -> None:
    """On a node that is broken already, no installation could be proved."""
    if not Path(socket_path(runtime_endpoint)).is_socket():
        raise StreamError(f"the kubelet's runtime, {runtime_endpoint}, is not there")
    if why := trio.run(why_not_ready, service.kubelet):
        raise StreamError(why)


def _unit_files(record: Record, grace: float) -> Files:
    proxy = host.find_proxy() if record.has_bypass else None
    units = service_units(record.runtime_endpoint, record.kubelet_unit, record.flags, grace, proxy)
    files: Files = {}
    for name in SERVICE, *BYPASS_UNITS:
        files[UNITS / name] = units[name].encode() if name in units else None
        if link := ENABLING_LINKS.get(name):
            files[link] = UNITS / name if name in units else None
    return files


def _server_action(has_new_units: bool, is_new_code: bool) -> Literal["restart", "reload"] | None:
    with suppress(StreamError):
        can_reload = server_status(INSTALLED_RELAY).control_version == messages.VERSION
        if can_reload and not has_new_units:
            return "reload" if is_new_code else None
    return "restart"


def _describe(files: Files) -> Iterator[str]:
    for path, wanted in files.items():
        if isinstance(wanted, Path):
            yield f"link {path} to {wanted}"
        else:
            yield f"{'remove' if wanted is None else 'write'} {path}"
