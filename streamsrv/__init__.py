"""The node-side streaming server of Kubernetes.

The public API is the names in `__all__`, and the modules `sync`, `aio` and `testing`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"

if TYPE_CHECKING:
    from . import aio as aio
    from . import sync as sync
    from .client.jobs import JobInfo
    from .client.library import Client
    from .client.output import Output, PodProcess, Result
    from .client.shell.shell import FileInfo, Shell
    from .common.errors import (
        ConfigError,
        FileError,
        NoExitCode,
        NoSuchFile,
        NoSuchFolder,
        NoSuchProgram,
        NotFound,
        Refused,
        StreamError,
        Unavailable,
        Unsupported,
    )
    from .common.options import ExecOptions
    from .common.pods import Container, Pod
    from .common.process import Process
    from .protocols.remotecommand import Stdio, TerminalSize
    from .server.runtime.base import Runtime
    from .server.service.embedded import open_server
    from .server.service.resources import Server
    from .server.settings import Settings

__all__ = [
    "Client",
    "ConfigError",
    "Container",
    "ExecOptions",
    "FileError",
    "FileInfo",
    "JobInfo",
    "NoExitCode",
    "NoSuchFile",
    "NoSuchFolder",
    "NoSuchProgram",
    "NotFound",
    "Output",
    "Pod",
    "PodProcess",
    "Process",
    "Refused",
    "Result",
    "Runtime",
    "Server",
    "Settings",
    "Shell",
    "Stdio",
    "StreamError",
    "TerminalSize",
    "Unavailable",
    "Unsupported",
    "open_server",
]

# Each name is imported on first use, so that a client does not load the server's modules.
_MODULES = {
    "client.jobs": ("JobInfo",),
    "client.library": ("Client",),
    "client.output": ("Output", "PodProcess", "Result"),
    "client.shell.shell": ("FileInfo", "Shell"),
    "common.errors": (
        "ConfigError",
        "FileError",
        "NoExitCode",
        "NoSuchFile",
        "NoSuchFolder",
        "NoSuchProgram",
        "NotFound",
        "Refused",
        "StreamError",
        "Unavailable",
        "Unsupported",
    ),
    "common.options": ("ExecOptions",),
    "common.pods": ("Container", "Pod"),
    "common.process": ("Process",),
    "protocols.remotecommand": ("Stdio", "TerminalSize"),
    "server.runtime.base": ("Runtime",),
    "server.service.embedded": ("open_server",),
    "server.service.resources": ("Server",),
    "server.settings": ("Settings",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("aio", "sync"):
            return import_module(f".{name}", __name__)
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f".{module}", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
