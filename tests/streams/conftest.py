from contextlib import ExitStack
from functools import cache

import pytest

from .targets import KINDS


@pytest.fixture(scope="session")
def shared_target(tmp_path_factory):
    with ExitStack() as stack:
        yield cache(
            lambda kind: stack.enter_context(KINDS[kind](kind, tmp_path_factory.mktemp(kind)))
        )


@pytest.fixture
def target(request, shared_target, tmp_path):
    """`process`, unless the test chooses with `targets.on`."""
    kind, flavour = getattr(request, "param", ("process", "websocket"))
    with KINDS[kind](kind, tmp_path, flavour, shared_target(kind)) as target:
        yield target
