"""Values that users write in flags: addresses, endpoints, durations and the state folder."""

import os
from pathlib import Path

import durationpy

from .errors import ConfigError

DEFAULT_RUNTIME_ENDPOINT = "unix:///run/containerd/containerd.sock"


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "streamsrv"


def split_address(address: str) -> tuple[str, int]:
    """`HOST:PORT`, `[IPV6]:PORT`, or `:PORT` for every interface."""
    host, colon, port = address.rpartition(":")
    if not (colon and port.isdecimal() and int(port) <= 0xFFFF):
        raise ConfigError(f"{address!r} is not an address of the form HOST:PORT")
    return host.strip("[]") or "0.0.0.0", int(port)


def join_address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def socket_path(endpoint: str) -> str:
    path = endpoint.removeprefix("unix://")
    if "://" in path or not path:
        raise ConfigError(f"{endpoint!r} is not an endpoint of the form unix:///path")
    return path


def parse_duration(text: str) -> float:
    """The seconds in a Go-style duration, or in a bare number. Raises `ValueError`."""
    with_unit = f"{text}s" if text[-1:].isdigit() else text
    try:
        seconds = float(durationpy.from_str(with_unit).total_seconds())
    except (ValueError, OverflowError):
        raise ValueError(f"{text!r} is not a duration such as 500ms, 30s or 1h30m") from None
    if seconds < 0 or not text:
        raise ValueError(f"{text!r} is not a duration of 0 or more")
    return seconds
