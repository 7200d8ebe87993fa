"""A `securityContext`, as the rights of a local process.

A field that limits a pod is honoured or is an error, so nothing runs with more than it asked for.
"""

import os
import pwd
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec

from streamsrv.common.errors import ConfigError
from streamsrv.server.unix.children import UnixUser

_Id = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
_Capability = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z_]+\Z")]
CANNOT_CONFINE = "a local process cannot be confined like this, and would have more rights"


class _Capabilities(msgspec.Struct, forbid_unknown_fields=True):
    """A container's `capabilities`. It starts from the server's own, so `add` only spares some."""

    add: list[_Capability] = []
    drop: list[_Capability] = []


class _Context(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    """The fields that a pod's `securityContext` shares with a container's."""

    run_as_user: _Id | None = None
    run_as_group: _Id | None = None
    run_as_non_root: bool | None = None
    seccomp_profile: dict[str, Any] = {}
    app_armor_profile: dict[str, Any] = {}
    se_linux_options: dict[str, Any] = {}
    windows_options: dict[str, Any] = {}  # a Linux node ignores it too


class _PodContext(_Context):
    """A pod's `securityContext`."""

    fs_group: _Id | None = None
    supplemental_groups: list[_Id] = []
    sysctls: list[Any] = []
    supplemental_groups_policy: str = ""  # these three are about images and volumes
    fs_group_change_policy: str = ""
    se_linux_change_policy: str = ""

    @property
    def groups(self) -> list[int]:
        return self.supplemental_groups + ([] if self.fs_group is None else [self.fs_group])


class _ContainerContext(_Context):
    """A container's `securityContext`."""

    capabilities: _Capabilities = msgspec.field(default_factory=_Capabilities)
    allow_privilege_escalation: bool = True
    read_only_root_filesystem: bool = False
    privileged: bool = False  # these two ask for what a local process has anyway
    proc_mount: str = ""


Context = TypeVar("Context", bound=_Context)


@dataclass(frozen=True)
class Rights:
    """What a container's processes give up. By default they have the server's own rights."""

    setpriv_options: Sequence[str] = ()  # for setpriv(1), which then runs the command
    user: UnixUser | None = None
    home: str = ""


def check_pod_context(fields: Mapping[str, Any]) -> None:
    if _parse(fields, _PodContext, "spec.securityContext").sysctls:
        raise ConfigError(
            "spec.securityContext.sysctls: a local pod has no kernel settings of its own"
        )


def pod_groups(pod_fields: Mapping[str, Any]) -> list[int]:
    """The groups that every process of the pod has, whoever its user is."""
    return _parse(pod_fields, _PodContext, "securityContext").groups


def rights_of(pod_fields: Mapping[str, Any], container_fields: Mapping[str, Any]) -> Rights:
    """Raises `ConfigError`, whose message starts with `securityContext`."""
    pod = _parse(pod_fields, _PodContext, "securityContext")
    own = _parse(container_fields, _ContainerContext, "securityContext")
    if own.read_only_root_filesystem:
        raise ConfigError(f"securityContext.readOnlyRootFilesystem: {CANNOT_CONFINE}")
    user = _first(own.run_as_user, pod.run_as_user, os.geteuid())
    if _first(own.run_as_non_root, pod.run_as_non_root, False) and user == 0:
        raise ConfigError("securityContext.runAsNonRoot: it would run as root; set runAsUser")
    default_group, home = (os.getegid(), "") if user == os.geteuid() else _group_and_home(user)
    group = _first(own.run_as_group, pod.run_as_group, default_group)
    groups = pod.groups
    # Without root there are no capabilities to drop, but a set-uid program could regain some.
    may_gain = own.allow_privilege_escalation and not (user and own.capabilities.drop)
    options = [] if may_gain else ["--no-new-privs"]
    if own.capabilities.drop and not user:
        changes = [f"-{_plain(name)}" for name in own.capabilities.drop]
        if "-all" in changes:
            changes = ["-all", *(f"+{_plain(name)}" for name in own.capabilities.add)]
        options += [f"--bounding-set={','.join(changes)}", "--inh-caps=-all"]
    if os.geteuid():
        _check_is_own(user, group, groups)
    elif user or group != os.getegid() or groups:
        return Rights(options, UnixUser(user, group, [group, *groups]), home)
    return Rights(options)


def _parse(fields: Mapping[str, Any], kind: type[Context], where: str) -> Context:
    try:
        context = msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        why, _, field = str(error).partition(" - at `$")
        raise ConfigError(f"{where}{field.rstrip('`')}: {why}") from None
    for name in "seccompProfile", "appArmorProfile", "seLinuxOptions":
        if fields.get(name) and fields[name].get("type") != "Unconfined":
            raise ConfigError(f"{where}.{name}: {CANNOT_CONFINE}")
    return context


def _check_is_own(user: int, group: int, groups: Sequence[int]) -> None:
    for field, is_own in (
        ("runAsUser", user == os.geteuid()),
        ("runAsGroup", group == os.getegid()),
        ("fsGroup or supplementalGroups", set(groups) <= {os.getegid(), *os.getgroups()}),
    ):
        if not is_own:
            raise ConfigError(f"securityContext.{field}: only a server that is root can change it")


def _group_and_home(user: int) -> tuple[int, str]:
    """For an unknown user, those that a container runtime gives."""
    with suppress(KeyError):
        entry = pwd.getpwuid(user)
        return entry.pw_gid, entry.pw_dir
    return 0, "/"


def _first(*choices: Any) -> Any:
    return next(choice for choice in choices if choice is not None)


def _plain(capability: str) -> str:
    return capability.lower().removeprefix("cap_")
