"""Whether a container's profiles limit its use of the network. A tunnel is not bound by them."""

import operator
import socket
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

_ALLOWING = "SCMP_ACT_ALLOW", "SCMP_ACT_LOG"
_COMPARISONS = {
    f"SCMP_CMP_{n.upper()}": getattr(operator, n) for n in ["eq", "ne", "lt", "le", "gt", "ge"]
}
_CALLS: list[tuple[str, Sequence[int]]] = [
    ("socket", (socket.AF_INET, socket.SOCK_STREAM, 0)),
    ("socket", (socket.AF_INET, socket.SOCK_DGRAM, 0)),
    ("socket", (socket.AF_INET6, socket.SOCK_STREAM, 0)),
    *((name, ()) for name in ("connect", "bind", "listen", "accept4")),
]
# The runtimes' own profiles and types, which allow all that a tunnel does
_USUAL_APPARMOR = (
    "cri-containerd.apparmor.d",
    "crio-default",
    "containers-default",
    "docker-default",
)
_USUAL_SELINUX = "container_t", "container_init_t", "spc_t"


class _Condition(msgspec.Struct):
    """An entry of a seccomp rule's `args`."""

    index: int
    value: int
    op: str


class _SeccompRule(msgspec.Struct):
    """An entry of `linux.seccomp.syscalls` in `config.json`."""

    names: list[str]
    action: str
    args: list[_Condition] | None = None

    def applies(self, name: str, arguments: Sequence[int]) -> bool:
        """A condition that cannot be judged counts against the call."""
        return name in self.names and all(
            _COMPARISONS[each.op](arguments[each.index], each.value)
            if each.op in _COMPARISONS and each.index < len(arguments)
            else self.action not in _ALLOWING
            for each in self.args or []
        )


class Seccomp(msgspec.Struct, rename="camel"):
    """`linux.seccomp` in `config.json`."""

    default_action: str = _ALLOWING[0]
    syscalls: list[_SeccompRule] | None = None

    def allows(self, name: str, arguments: Sequence[int]) -> bool:
        actions = [rule.action for rule in self.syscalls or [] if rule.applies(name, arguments)]
        return all(action in _ALLOWING for action in actions or [self.default_action])


def network_confinement(process: Mapping[str, Any], seccomp: Seccomp | None) -> str:
    """What may forbid the container something that a tunnel does. Empty if nothing does."""
    if seccomp and not all(seccomp.allows(*call) for call in _CALLS):
        return "the container's seccomp profile"
    profile = process.get("apparmorProfile") or "unconfined"
    if not profile.startswith(_USUAL_APPARMOR) and profile != "unconfined":
        return f"the container's AppArmor profile {profile}"
    label = process.get("selinuxLabel")
    if label and not set(label.split(":")[2:3]) & set(_USUAL_SELINUX):
        return f"the container's SELinux label {label}"
    return ""
