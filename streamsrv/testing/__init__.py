"""For tests of code that talks to Kubernetes, and of custom runtimes.

With pytest, `pytest_plugins = ["streamsrv.testing"]` provides the fixture `fake_cluster`.
"""

from importlib.util import find_spec

from .cluster import FakeCluster
from .contract import check_runtime
from .scripts import Call

if find_spec("pytest"):
    from .plugin import fake_cluster as fake_cluster

__all__ = ["Call", "FakeCluster", "check_runtime"]
