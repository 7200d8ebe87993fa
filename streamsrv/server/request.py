"""What a client asked of the server, whichever dialect and transport brought it."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from streamsrv.common import limits
from streamsrv.common.errors import Refused
from streamsrv.common.pods import Container, Pod
from streamsrv.protocols.remotecommand import Stdio

_WORD_OVERHEAD = 64  # what Python needs for a string, besides its characters

# How a request's user is known. The last two mean that `user` is not the one who asked.
HowKnown = Literal["certificate", "token", "admission", "ambiguous", "unknown"]


@dataclass(frozen=True)
class User:
    """An authenticated client, with the fields of Kubernetes' UserInfo."""

    name: str
    groups: tuple[str, ...] = ()
    uid: str = ""
    extra: Mapping[str, Sequence[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Action:
    """What a SubjectAccessReview asks about: a resource, or else a bare `path`."""

    verb: str
    resource: str = ""
    subresources: tuple[str, ...] = ("",)  # permission for any one of them is enough
    namespace: str = ""
    name: str = ""
    path: str = ""
    group: str = ""  # the resource's API group


@dataclass(frozen=True, slots=True)
class Request:
    """Who asked for what. It holds plain values only, so it can be passed between processes.

    A session's request is complete when the session is admitted, and never changes after that.
    A refused request has only the fields that were known when it was refused.
    """

    peer: str = ""  # the client's address
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    user: str = ""
    groups: Sequence[str] = ()
    verb: str = ""
    namespace: str = ""
    pod: str = ""
    container: str = ""
    command: Sequence[str] = ()
    ports: Sequence[int] = ()
    transport: str = "http"
    protocol: str = ""
    stdio: Stdio = field(default_factory=Stdio)
    is_from_go: bool = False  # whether the User-Agent is that of kubectl or another Go program
    is_translated: bool = False  # whether it is that of an API server's WebSocket-to-SPDY proxy
    job: str = ""  # the name of the job that a built-in command is about
    identity: HowKnown = "unknown"
    candidates: Sequence[str] = ()  # if it is ambiguous, the names of whom one has asked
    node: str = ""
    pod_uid: str = ""
    is_handed_off: bool = False  # whether `peer` has brought a ticket for it

    @property
    def askers(self) -> Sequence[str]:
        """The names of whom one has asked. Empty if that is not known."""
        return () if self.identity == "unknown" else self.candidates or [self.user]

    @property
    def command_size(self) -> int:
        """Roughly how much memory the command takes."""
        return sum(map(len, self.command)) + _WORD_OVERHEAD * len(self.command)


@dataclass(frozen=True, slots=True)
class StreamingCall:
    """An Exec, Attach or PortForward from the kubelet, whose `request` has no names yet."""

    request: Request
    target_id: str  # the runtime's id for the container, or for a port-forward the sandbox


@dataclass(frozen=True)
class PendingRequest:
    """A streaming call whose target a worker has found. A port-forward has no container."""

    request: Request
    pod: Pod
    container: Container | None = None


@dataclass(frozen=True, slots=True)
class AdmittedExec:
    """What a ticket stands for: a command, one run of a container, and the fields of a `Grant`."""

    request: Request
    container_id: str
    restart_count: int
    users: Sequence[User]
    needs: Sequence[Sequence[Action]]
    is_reviewed: bool
    is_server_owner: bool


def check_command(command: Sequence[str]) -> None:
    """Raises `Refused` for a command that no runtime should be given."""
    if not command:
        raise Refused(400, "you must specify at least one command for the container")
    text = " ".join(command)
    if len(text.encode(errors="replace")) >= limits.COMMAND:
        raise Refused(413, f"argument list too long: the limit is {limits.COMMAND} bytes")
    if "\0" in text:
        raise Refused(400, "a command cannot contain a NUL byte")
