"""How a server behaves. Each field is the `streamsrv serve` flag of the same name."""

import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from streamsrv.common.errors import ConfigError
from streamsrv.common.values import default_state_dir, split_address


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The configuration of one server. Times are in seconds.

    Raises `ConfigError` for values that are wrong or that contradict each other.
    """

    listen: str = "127.0.0.1:10350"
    state_dir: Path = field(default_factory=default_state_dir)
    node_name: str = field(default_factory=lambda: os.uname().nodename.lower())

    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_san: Sequence[str] = ()
    client_ca: Path | None = None
    allow_user: Sequence[str] = ()
    allow_group: Sequence[str] = ()
    allow_origin: Sequence[str] = ()

    stream_creation_timeout: float = 30
    idle_timeout: float = 4 * 3600
    drain_timeout: float = 0
    on_disconnect: Literal["hangup", "kill", "keep"] = "hangup"
    forward_stall_timeout: float = 10
    forward_errors: Literal["quiet", "report"] = "quiet"
    max_sessions: int = 10_000
    buffer_budget: int = 64 * 2**20
    shutdown_grace: float = 10

    allow_exec_as: Literal["none", "non-root", "any"] = "none"
    builtins: bool = False
    no_builtins: bool = False
    handoff: bool = False
    max_jobs: int = 10_000
    max_jobs_per_pod: int = 1000
    job_spool_size: int = 64 * 2**20
    job_spool_per_pod: int = 512 * 2**20
    job_spool_total: int = 2 * 2**30
    job_retention: float = 24 * 3600

    audit_log: Path | None = None
    record_dir: Path | None = None
    record_input: bool = False
    record_stream_size: int = 64 * 2**10
    record_retention: float = 0
    record_total: int = 0
    identity_kubeconfig: Path | None = None
    require_identity: bool = False
    cri_listen: str | None = None
    cri_fallback: Literal["auto", "allow", "refuse"] = "auto"

    def __post_init__(self) -> None:
        split_address(self.listen)
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ConfigError("--tls-cert and --tls-key go together")
        for name in "record_input", "record_retention", "record_total":
            if getattr(self, name) and self.record_dir is None:
                raise ConfigError(f"--{name.replace('_', '-')} needs --record-dir")
        if self.require_identity and self.identity_kubeconfig is None:
            raise ConfigError("--require-identity needs --identity-kubeconfig")
        if self.require_identity and self.cri_fallback == "allow":
            raise ConfigError("--require-identity cannot go with --cri-fallback allow")
        if self.on_disconnect not in ("hangup", "kill", "keep"):
            raise ConfigError("--on-disconnect must be hangup, kill or keep")
        if self.cri_fallback not in ("auto", "allow", "refuse"):
            raise ConfigError("--cri-fallback must be auto, allow or refuse")
        if self.allow_exec_as not in ("none", "non-root", "any"):
            raise ConfigError("--allow-exec-as must be none, non-root or any")
        if self.builtins and self.no_builtins:
            raise ConfigError("--builtins cannot go with --no-builtins")
        if self.handoff and not self.has_builtins(under_kubelet=bool(self.cri_listen)):
            raise ConfigError("--handoff needs --builtins")
        if self.stream_creation_timeout <= 0:
            raise ConfigError("--stream-creation-timeout must be more than 0")

    @property
    def disconnect_signal(self) -> int | None:
        """What a command gets when its client has gone."""
        return {"hangup": signal.SIGHUP, "kill": signal.SIGKILL, "keep": None}[self.on_disconnect]

    def has_builtins(self, *, under_kubelet: bool) -> bool:
        """Built-in commands step around a cluster's admission rules, so there they are opt-in."""
        return self.builtins if under_kubelet else not self.no_builtins
