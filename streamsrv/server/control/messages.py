"""The messages between the supervisor and a worker.

After a reload the two run different releases. So a field may be added only with a default, and
fields and notices that the receiver does not know are ignored. Any other change needs a new
`VERSION`, and a worker that lists every version which it can speak in `Hello`.

A call gets a reply, named in its docstring. A notice gets none.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec

from streamsrv.certs.contexts import Identity
from streamsrv.common.options import ExecOptions
from streamsrv.common.pods import Container, Pod
from streamsrv.protocols.remotecommand import Stdio, Stream, TerminalSize
from streamsrv.server.identity.sighting import Sighting
from streamsrv.server.jobs.calls import AnyCall
from streamsrv.server.observe.ledger import Ending, Usage
from streamsrv.server.request import AdmittedExec, Request, StreamingCall
from streamsrv.server.settings import Settings

VERSION = 2
HEARTBEAT_INTERVAL = 1


class Message(msgspec.Struct, frozen=True):
    """A call or a notice. It is sent under the name of its class."""


# A worker's start and end


class RuntimeChoice(msgspec.Struct, frozen=True):
    """Which runtime a worker is to use. With `process`, it borrows the supervisor's."""

    kind: Literal["process", "cri", "oci"]
    endpoint: str = ""
    exec_via: Literal["auto", "direct", "stream"] = "auto"
    root: Path | None = None
    binary: str | None = None
    toolbox: Path | None = None


class WorkerOptions(msgspec.Struct, frozen=True):
    """The flags of `streamsrv serve` that a worker needs beside the `Settings`."""

    runtime: RuntimeChoice
    log_format: str
    log_level: str
    cluster_kubeconfig: Path | None = None
    node_certificate: Path | None = None  # replaces the credentials of that kubeconfig


class WorkerConfig(msgspec.Struct, frozen=True):
    """All that a worker is told when it starts."""

    settings: Settings
    options: WorkerOptions
    owner: Identity | None  # None while the TLS port is not open
    scratch: Path | None
    has_state_lock: bool


class Hello(Message, frozen=True):
    """A worker's first call. Reply: `WorkerConfig`, with the state lock and listening sockets."""

    versions: Sequence[int]
    release: str


class Ready(Message, frozen=True):
    """A worker's notice that it accepts connections."""


class Heartbeat(Message, frozen=True):
    """A worker's call, once a second. Reply: the bytes that other workers hold in buffers."""

    usage: Usage
    dropped_log_lines: int  # since the worker began


class GiveWay(Message, frozen=True):
    """A notice to a worker: whether to let other workers take new connections first."""

    is_on: bool


class Retire(Message, frozen=True):
    """A notice to a worker: accept no more connections, and exit after the last command."""


class StopAdmitting(Message, frozen=True):
    """A notice to a worker: admit no more sessions, and exit after the last one."""


class FailSessions(Message, frozen=True):
    """A notice to a worker: the grace period is over."""


# A worker's use of the ledger. Each of these is the method of `Ledger` with that name.


class Admit(Message, frozen=True):
    """A call, or a notice if it cannot be refused. Reply: None."""

    request: Request


class RecordStart(Message, frozen=True):
    """A notice."""

    session_id: str
    seconds: float
    toolbox: bool


class CountBytes(Message, frozen=True):
    """A notice."""

    session_id: str
    bytes_in: int
    bytes_out: int


class RecordEnd(Message, frozen=True):
    """A notice."""

    session_id: str
    ending: Ending


class Release(Message, frozen=True):
    """A notice."""

    session_id: str


class CountRefusal(Message, frozen=True):
    """A notice."""

    reason: str


class RecordRefusal(Message, frozen=True):
    """A notice."""

    request: Request
    reason: str
    message: str


class Flush(Message, frozen=True):
    """A call. Reply: None."""


class RenderMetrics(Message, frozen=True):
    """A call. Reply: bytes."""

    usage: Usage


# The relay's streaming URLs, and tickets


class CheckCall(Message, frozen=True):
    """A call to a worker, before the kubelet gets a URL. Reply: `Sighting`, if it can serve it."""

    call: StreamingCall


class RedeemToken(Message, frozen=True):
    """A worker's call, with the segments of a URL's path. Reply: `StreamingCall`."""

    segments: list[str]


class IssueTicket(Message, frozen=True):
    """A worker's call. Reply: the encoded ticket."""

    admitted: AdmittedExec
    node_ip: str


class RedeemTicket(Message, frozen=True):
    """A worker's call. Reply: `AdmittedExec`."""

    token: str


# Who has asked, and what an operator does to a session or a job


class IdentifySession(Message, frozen=True):
    """A worker's call. Reply: a list of `User`."""

    sighting: Sighting


class Dismiss(Message, frozen=True):
    """A call to the worker or holder that has this session or job. Reply: None."""

    session_id: str
    why: str


class Follow(Message, frozen=True):
    """Such a call too. Reply: None, with a socket that gets the output from now on."""

    session_id: str


# An operator's calls, on the admin socket


class ServerStatus(msgspec.Struct, frozen=True, kw_only=True):
    """How a server that has a relay is."""

    pid: int
    control_version: int  # a release with another `VERSION` needs a restart
    release: str
    worker_release: str  # of the current workers, if there are any
    faults: dict[str, str]  # for each part that is down, why
    kubelet_pids: list[int]
    sessions: int
    running_jobs: int


class GetStatus(Message, frozen=True):
    """A call. Reply: `ServerStatus`."""


class GetMetrics(Message, frozen=True):
    """A call. Reply: bytes."""


class Reload(Message, frozen=True):
    """A call, which fails if the reload does. Reply: None."""


class ListedSession(msgspec.Struct, frozen=True):
    """An open session, or a running job."""

    request: Request
    age: float
    bytes_in: int
    bytes_out: int


class ObservedFiles(msgspec.Struct, frozen=True):
    """Where a server keeps its past sessions."""

    node: str
    audit_log: Path | None
    record_dir: Path | None


class GetFiles(Message, frozen=True):
    """A call. Reply: `ObservedFiles`."""


class OversightCall(Message, frozen=True, kw_only=True):
    """A call of `streamsrv sessions`.

    If that runs in an exec on this node, `mark` is a random word in the exec's command. It tells
    which session is the operator's own, and so who the operator is.
    """

    mark: str = ""


class ListSessions(OversightCall, frozen=True):
    """Reply: a list of `ListedSession`."""


class KillSessions(OversightCall, frozen=True):
    """End the one with this id, or all of this user. Reply: a list of `ListedSession`."""

    session_id: str = ""
    user: str = ""


class WatchSession(OversightCall, frozen=True):
    """Reply: that of `Follow`."""

    session_id: str


# Jobs. To the supervisor, the job holder is one more worker, which has no listening sockets.


class ConnectToHolder(Message, frozen=True):
    """A worker's call, which the supervisor passes on. Reply: None, with a socket to the holder."""


class CallJobTable(Message, frozen=True):
    """A worker's call on that socket. Reply: that of `call`."""

    call: AnyCall


# A worker's use of the supervisor's local pods. The worker chooses each `handle`.


class RuntimeMessage(Message, frozen=True):
    """A message from a worker to the supervisor's runtime."""


class PodsChanged(Message, frozen=True):
    """A notice to a worker."""


class ListPods(RuntimeMessage, frozen=True):
    """A call. Reply: a list of `Pod`."""


class FindLog(RuntimeMessage, frozen=True):
    """A call. Reply: a path, or None."""

    pod: Pod
    container: Container
    previous: bool


class Dial(RuntimeMessage, frozen=True):
    """A call. Reply: None, with the connected socket."""

    pod: Pod
    port: int


class FindNetworkRights(RuntimeMessage, frozen=True):
    """A call. Reply: the `user` and `may_bind_low_ports` of the container's `KernelNetwork`."""

    pod: Pod
    container: Container


class OpenProcess(RuntimeMessage, frozen=True):
    """A call to exec, or with no command to attach. Reply: `OpenedProcess`."""

    handle: int
    pod: Pod
    container: Container
    command: Sequence[str] | None
    stdio: Stdio
    deadline: float = 0  # on the monotonic clock; later, the caller may have reported a failure
    options: ExecOptions = msgspec.field(default_factory=ExecOptions)


class OpenedProcess(msgspec.Struct, frozen=True):
    """The streams that a process has. Those of an exec come as descriptors, in this order."""

    streams: list[Stream]
    pid: int = 0
    start_time: int = 0
    uses_toolbox: bool = False


class ProcessMessage(RuntimeMessage, frozen=True):
    """A message about an open process."""

    handle: int


class WaitForExit(ProcessMessage, frozen=True):
    """A call. Reply: the exit code."""


class ReadOutput(ProcessMessage, frozen=True):
    """A call, for an attach. Reply: bytes."""

    stream: Stream
    max_bytes: int | None


class WriteInput(ProcessMessage, frozen=True):
    """A call, for an attach; no data closes the input. Reply: whether the input was still open."""

    data: bytes | None


class ResizeTerminal(ProcessMessage, frozen=True):
    """A call. Reply: None."""

    size: TerminalSize


class SignalProcess(ProcessMessage, frozen=True):
    """A notice."""

    signal: int


class CloseProcess(ProcessMessage, frozen=True):
    """A notice."""
