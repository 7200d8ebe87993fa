import itertools
from contextlib import ExitStack

import hypothesis
import pytest

from tests.support.server import ServerProcess
from tests.support.tools import LAB

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("lab") and not LAB:
        pytest.skip("needs the lab; see docs/testing.md")


@pytest.fixture
def serve(tmp_path):
    """Start `streamsrv serve` with the given flags, for this test alone."""
    numbers = itertools.count()
    with ExitStack() as stack:

        def start(*flags, folder=None, **options):
            folder = folder or tmp_path / f"server{next(numbers)}"
            return stack.enter_context(ServerProcess(folder, *flags, **options))

        yield start
