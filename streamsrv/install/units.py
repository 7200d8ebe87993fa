"""The systemd units of an installation.

The kubelet's endpoint is a link. It leads to the relay while the service runs, and otherwise to the
bypass: systemd's own proxy to the runtime, which needs no file of streamsrv's.

A link straight to the runtime would need no process, but nothing could then make the kubelet drop
that connection and come back. A socket that systemd holds for both would start the proxy whenever a
connection arrives.

| The service has          | So that                                                               |
|--------------------------|-----------------------------------------------------------------------|
| Type=notify, Before=     | At boot, the kubelet starts once the server is ready                  |
| Restart=, RestartSteps=  | systemd never gives up, and a crash loop seldom moves the kubelet     |
| WatchdogSec=10, SIGKILL  | A frozen server goes in time, with no core dump of its keys. A node   |
|                          | is NotReady after 30 s, of which the kubelet's back-off takes 13      |
| KillMode=process         | The bypass need not wait while workers end and audit their sessions   |
| OOM*                     | It is spared as containerd is, and a lost worker does not stop it     |
| LimitNOFILE, TasksMax    | systemd's defaults do not cap the number of sessions                  |
"""

from collections.abc import Sequence
from pathlib import Path

from streamsrv.common.values import socket_path
from .paths import (
    BYPASS,
    BYPASS_SERVICE,
    BYPASS_SOCKET,
    BYPASS_TIMER,
    BYPASS_UNITS,
    BYPASSED,
    INSTALLED_RELAY,
    PROGRAM,
    RELAY,
    SERVICE,
    STATE,
    kubelet_link,
)
from .systemd import command_line

HEADER = "# Written by streamsrv install, which overwrites it.\n"
_STOP_MARGIN = 20  # after --shutdown-grace, for hanging up what is left


def service_units(
    runtime_endpoint: str, kubelet_unit: str, flags: Sequence[str], grace: float, proxy: Path | None
) -> dict[str, str]:
    """Each unit's text, by its name. Without `proxy` there is no bypass."""
    link = kubelet_link(runtime_endpoint)
    own_flags = [
        "--runtime=cri",
        f"--runtime-endpoint={runtime_endpoint}",
        f"--cri-listen={INSTALLED_RELAY}",
        f"--state-dir={STATE}",
    ]
    service = f"""{HEADER}\
# Add no sandboxing (NoNewPrivileges, SystemCallFilter, Nice...): commands in pods would inherit it.
[Unit]
Description=streamsrv, between the kubelet and its runtime
After=containerd.service crio.service
Before={kubelet_unit}
StartLimitIntervalSec=0

[Service]
Type=notify
ExecStart={command_line([PROGRAM, "serve", *own_flags, *flags])}
ExecReload={PROGRAM} reload
{_BYPASS_HOOKS if proxy else ""}\
{_pointing(link, RELAY)}
Restart=always
RestartSec=1
RestartSteps=5
RestartMaxDelaySec=10
KillMode=process
TimeoutStartSec=30
TimeoutStopSec={grace + _STOP_MARGIN:.0f}
WatchdogSec=10
WatchdogSignal=SIGKILL
OOMScoreAdjust=-999
OOMPolicy=continue
LimitNOFILE=1048576
TasksMax=infinity

[Install]
WantedBy=multi-user.target
"""
    if not proxy:
        return {SERVICE: service}
    return {SERVICE: service, **_bypass_units(link, socket_path(runtime_endpoint), proxy)}


# Stopping the proxy drops the kubelet's connection, and so it comes back to the relay.
_BYPASS_HOOKS = f"""\
ExecStopPost=-/bin/sh -c 'if [ "$$SERVICE_RESULT" = success ]; \\
  then exec systemctl --no-block start {BYPASS_TIMER}; \\
  else exec systemctl --no-block start {BYPASS_SOCKET}; fi'
ExecStartPost=systemctl stop {" ".join(BYPASS_UNITS)}
"""


def _pointing(link: Path, target: Path) -> str:
    return f"ExecStartPost=mkdir -p {link.parent}\nExecStartPost=ln -sfn {target} {link}"


def _bypass_units(link: Path, runtime_socket: str, proxy: Path) -> dict[str, str]:
    timer = f"""{HEADER}\
[Unit]
Description=Lead the kubelet around streamsrv, unless that is only restarting
StartLimitIntervalSec=0

[Timer]
Unit={BYPASS_SOCKET}
OnActiveSec=5
AccuracySec=100ms
RemainAfterElapse=no
"""
    socket = f"""{HEADER}\
[Unit]
Description=Lead the kubelet around streamsrv
StartLimitIntervalSec=0

[Socket]
ListenStream={BYPASS}
SocketMode=0600
DirectoryMode=0700
TriggerLimitIntervalSec=0
{_pointing(link, BYPASS)}

[Install]
WantedBy=multi-user.target
"""
    service = f"""{HEADER}\
[Unit]
Description=The kubelet is bypassing streamsrv
StartLimitIntervalSec=0

[Service]
ExecStartPre=-echo "streamsrv is not running, so the kubelet goes straight to its runtime." \\
  "Sessions are NOT AUDITED OR RECORDED until it is back. See: journalctl --unit {SERVICE}"
ExecStartPre=-touch {BYPASSED}
ExecStart={command_line([proxy, runtime_socket])}
SyslogIdentifier=streamsrv-bypass
SyslogLevel=crit
OOMScoreAdjust=-999
"""
    return {BYPASS_TIMER: timer, BYPASS_SOCKET: socket, BYPASS_SERVICE: service}
