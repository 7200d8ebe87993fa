"""`streamsrv uninstall`. After any step the node works, and running it again does the rest."""

import shutil
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import trio

from streamsrv.common.errors import StreamError
from . import host, proof
from .host import Say
from .node import RELEASE_LABEL, REVISION_LABEL, VERSION_LABEL, set_labels, why_not_ready
from .paths import (
    BYPASS_UNITS,
    COMMAND,
    ETC,
    HOME,
    IDENTITY_KUBECONFIG,
    PROGRAM,
    RECORD,
    RUN,
    SERVICE,
    STATE,
    UNITS,
)
from .plan import ENABLING_LINKS
from .record import Record, read_record
from .switch import find_kubelet_service
from .systemd import systemctl


def uninstall(say: Say, *, timeout: float, force: bool, delete_state: bool) -> None:
    record = read_record()
    state_dir = Path(record.state_dir) if record else STATE
    if record:
        host.wait_for_jobs(state_dir, say, force=force)
        _free_kubelet(record, time.monotonic() + timeout, say)
        _remove_server(say)
    elif (UNITS / SERVICE).exists():
        raise StreamError(
            f"{SERVICE} was installed by hand; install over it, or see docs/install.md"
        )
    if delete_state:
        shutil.rmtree(state_dir, ignore_errors=True)
    elif state_dir.exists():
        say(f"{state_dir} has certificates and jobs' output, and stays without --delete-state.")
    labels = dict.fromkeys([VERSION_LABEL, RELEASE_LABEL, REVISION_LABEL])
    trio.run(set_labels, find_kubelet_service().kubelet, labels)
    say("streamsrv is not installed, and the kubelet goes straight to its runtime.")


def _free_kubelet(record: Record, deadline: float, say: Say) -> None:
    file = Path(record.kubelet_file)
    file.unlink(missing_ok=True)
    if record.owns_kubelet_folder:
        with suppress(OSError):
            file.parent.rmdir()
    systemctl("daemon-reload")
    say(f"Restarting {record.kubelet_unit}")
    restarted = datetime.now(UTC).replace(microsecond=0)
    systemctl("restart", record.kubelet_unit)

    def check() -> None:
        service = find_kubelet_service()
        setting = service.kubelet.endpoint_settings()[-1]
        if setting != service.own_setting():
            raise StreamError(f"{setting.file or 'a flag'} still points the kubelet at streamsrv")
        if why := trio.run(why_not_ready, service.kubelet, restarted):
            raise StreamError(why)

    try:
        proof.keep_trying(check, deadline)
    except StreamError as error:
        raise StreamError(f"{error}; so streamsrv has been left running") from None


def _remove_server(say: Say) -> None:
    say(f"Removing {SERVICE}")
    for unit in SERVICE, *BYPASS_UNITS:
        if (UNITS / unit).exists():
            systemctl("stop", unit)
            with suppress(StreamError):  # systemd has forgotten it already
                systemctl("reset-failed", unit)
    for path in *ENABLING_LINKS.values(), *(UNITS / unit for unit in (SERVICE, *BYPASS_UNITS)):
        path.unlink(missing_ok=True)
    if COMMAND.is_symlink() and COMMAND.readlink() == PROGRAM:
        COMMAND.unlink()
    for folder in UNITS / f"{SERVICE}.d", RUN, HOME:
        shutil.rmtree(folder, ignore_errors=True)
    systemctl("daemon-reload")
    IDENTITY_KUBECONFIG.unlink(missing_ok=True)
    RECORD.unlink()
    with suppress(OSError):
        ETC.rmdir()
