"""The node-side streaming server of Kubernetes.

The public API is the names in `__all__`, and the modules `sync`, `aio` and `testing`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from . import aio as aio
    from . import sync as sync
    from .client.jobs import JobInfo
    from .client.library import Client, Result
    from .client.output import Output, PodProcess
    from .errors import ConfigError, NotFound, Refused, StreamError, Unavailable, Unsupported
    from .options import ExecOptions
    from .pods import Container, Pod
    from .process import Process
    from .protocols.remotecommand import Stdio, TerminalSize
    from .runtime.base import Runtime
    from .server.embedded import open_server
    from .server.lifecycle import Server
    from .settings import Settings

__all__ = [
    "Client",
    "ConfigError",
    "Container",
    "ExecOptions",
    "JobInfo",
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
    "client.library": ("Client", "Result"),
    "client.output": ("Output", "PodProcess"),
    "errors": ("ConfigError", "NotFound", "Refused", "StreamError", "Unavailable", "Unsupported"),
    "options": ("ExecOptions",),
    "pods": ("Container", "Pod"),
    "process": ("Process",),
    "protocols.remotecommand": ("Stdio", "TerminalSize"),
    "runtime.base": ("Runtime",),
    "server.embedded": ("open_server",),
    "server.lifecycle": ("Server",),
    "settings": ("Settings",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("aio", "sync"):
            return import_module(f".{name}", __name__)
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f".{module}", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
