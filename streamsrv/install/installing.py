"""`streamsrv install`: carrying out a plan, and proving that it has worked."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime

import trio

from streamsrv import __version__
from streamsrv.common.errors import StreamError, describe
from streamsrv.server.control.messages import ServerStatus
from . import host, manual, proof, systemd
from .bundle import remove_versions
from .host import Say
from .node import VERSION_LABEL, set_labels
from .paths import BYPASS_UNITS, CURRENT, HOME, INSTALLED_RELAY, SERVICE
from .plan import InstallPlan, ParseFlags, make_plan
from .systemd import systemctl
from .transaction import Transaction, changing_host, only_installer

_TIMER_MARGIN = 15  # so that an installer which is alive gives up first, and can say why


def install(
    flags: Sequence[str] | None,
    parse: ParseFlags,
    say: Say,
    *,
    bypass: bool | None,
    dry_run: bool,
    force: bool,
    timeout: float,
    labels: Mapping[str, str],
) -> None:
    """`flags` and `bypass` stay as they are if they are None."""
    with ExitStack() as stack:
        try:
            host.check_host()
            if not dry_run:
                stack.enter_context(only_installer())
            plan = make_plan(flags, bypass, parse)
        except (StreamError, OSError, UnicodeError) as error:
            raise StreamError(f"{describe(error)}. Nothing has been changed") from None
        _describe(plan, say, dry_run=dry_run)
        if not dry_run:
            _carry_out(plan, say, timeout=timeout, force=force)
            _label_node(plan, labels)


def _describe(plan: InstallPlan, say: Say, *, dry_run: bool) -> None:
    say(f"The kubelet runs as {plan.service.unit}, on {plan.record.runtime_endpoint}.")
    if plan.before == "by hand":
        say("streamsrv was installed by hand here, and is taken over.")
    steps = list(plan.steps())
    say(f"This {'would' if dry_run else 'will'}:" if steps else "Nothing needs to change.")
    for step in steps:
        say(f"  {step}")
    if dry_run and plan.server_action == "restart":
        for job in host.running_jobs(plan.old_state_dir):
            say(f"  first wait for the job {job}")


def _carry_out(plan: InstallPlan, say: Say, *, timeout: float, force: bool) -> None:
    if plan.server_action == "restart":
        host.wait_for_jobs(plan.old_state_dir, say, force=force)
    deadline, last_version = time.monotonic() + timeout, CURRENT.parent / _target_of_current()
    if not any(plan.steps()):
        status = proof.prove(deadline, None)
    else:
        try:
            with changing_host(timeout + _TIMER_MARGIN) as transaction:
                say(f"Unless this is proved within {timeout:g} s, the host undoes it by itself.")
                _switch_server(plan, transaction, deadline, say)
                restarted = _switch_kubelet(plan, transaction, say)
                say("Proving that the kubelet uses streamsrv, and that the node is Ready")
                status = proof.prove(deadline, restarted)
        except (StreamError, OSError) as error:
            raise StreamError(f"{describe(error)}. All changes have been undone") from None
        if last_version != plan.bundle.installed:
            remove_versions(keeping={plan.bundle.installed, last_version})
    manual.remove_virtual_environment()
    if not os.path.lexists(HOME / "bin"):
        (HOME / "bin").symlink_to("current/bin")
    _report(status, say)


def _label_node(plan: InstallPlan, labels: Mapping[str, str]) -> None:
    try:
        trio.run(set_labels, plan.service.kubelet, {VERSION_LABEL: __version__, **labels})
    except StreamError as error:
        raise StreamError(f"it is installed, but the node cannot be labelled: {error}") from None


def _target_of_current() -> str:
    return os.readlink(CURRENT) if CURRENT.is_symlink() else ""


def _switch_server(plan: InstallPlan, transaction: Transaction, deadline: float, say: Say) -> None:
    if not plan.bundle.installed.exists():
        say("Copying the bundle")
        transaction.copy_tree(plan.bundle.folder, plan.bundle.installed)
    for name in plan.damaged_files:
        plan.bundle.repair(name)
    transaction.on_undo(_undoing_server(plan))
    transaction.write(plan.server_files)
    systemctl("daemon-reload")
    if plan.server_action:
        say(f"{plan.server_action.capitalize()}ing {SERVICE}")
    if plan.server_action == "reload":
        proof.reload_server(INSTALLED_RELAY)
    elif plan.server_action:
        _restart_server(plan)
    proof.wait_for_server(deadline)


def _restart_server(plan: InstallPlan) -> None:
    try:
        systemctl("restart", SERVICE)
    except StreamError:
        raise StreamError(f"{SERVICE} did not start; see journalctl --unit {SERVICE}") from None
    if not plan.record.has_bypass:
        for unit in filter(systemd.is_active, BYPASS_UNITS):
            systemctl("stop", unit)


def _switch_kubelet(plan: InstallPlan, transaction: Transaction, say: Say) -> datetime | None:
    """Returns when the kubelet was restarted, to the second, as its reports have it."""
    if not plan.kubelet_files:
        return None
    restart = [("restart", plan.service.unit)]
    if plan.before == "nothing":  # the kubelet leaves the server before that stops
        transaction.on_undo(restart + _undoing_server(plan))
    else:
        transaction.on_undo(_undoing_server(plan) + restart)
    transaction.write(plan.kubelet_files)
    systemctl("daemon-reload")
    say(f"Restarting {plan.service.unit}")
    now = datetime.now(UTC).replace(microsecond=0)
    systemctl("--no-block", "restart", plan.service.unit)
    return now


def _undoing_server(plan: InstallPlan) -> list[tuple[str, str]]:
    # The bypass is stopped too, since the units that are put back may know of none.
    units = SERVICE, *BYPASS_UNITS
    stopping = [(verb, unit) for unit in units for verb in ("stop", "reset-failed")]
    return {
        "start": stopping,
        "restart": [*stopping, ("start", SERVICE)],
        "reload": [("reload-or-restart", SERVICE)],
        None: [],
    }[plan.server_action]


def _report(status: ServerStatus, say: Say) -> None:
    say(f"The kubelet is under streamsrv {status.worker_release}.")
    if why := status.faults.get("port"):
        say(f"Warning: no client can connect directly, though kubectl works: {why}")
