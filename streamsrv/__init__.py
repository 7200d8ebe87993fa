"""The node-side streaming server of Kubernetes.

The names in `__all__`, and `streamsrv.testing`, are the public API. All else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from .client.jobs import JobInfo
    from .client.library import Client, Result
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
    "Pod",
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
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f".{module}", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
