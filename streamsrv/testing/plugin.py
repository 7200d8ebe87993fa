"""The pytest fixture."""

from collections.abc import Iterator

import pytest

from .cluster import FakeCluster


@pytest.fixture
def fake_cluster() -> Iterator[FakeCluster]:
    """A running `FakeCluster`, for this test alone."""
    with FakeCluster() as cluster:
        yield cluster
