import itertools
import os
import shutil
from contextlib import ExitStack

import hypothesis
import pytest

from tests.support import signals
from tests.support.server import ServerProcess
from tests.support.tools import FULL_SIZE, LAB, ROOT, RUNTIME, UNDER_KUBELET

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def pytest_configure():
    signals.restore_for_children()


_LATER_CASES = pytest.StashKey()  # how many cases of the same test come after this one


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    made = yield
    for later, case in enumerate(reversed(made) if isinstance(made, list) else ()):
        case.stash[_LATER_CASES] = later
    return made


def _is_left_out(item):
    if item.get_closest_marker("containerd") and RUNTIME != "containerd":
        return True
    is_unsampled = item.get_closest_marker("sampled") and item.stash[_LATER_CASES] % 3
    return not FULL_SIZE and bool(is_unsampled or item.get_closest_marker("full_size"))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Spread the slow tests over the first half, so that others run while they wait."""
    left_out = set(filter(_is_left_out, items))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    slow = [item for item in items if item.get_closest_marker("slow")]
    items[:] = [item for item in items if item not in slow]
    step = len(items) // (2 * len(slow) or 1) + 1
    for index, item in enumerate(slow):
        items.insert(index * step, item)


def pytest_runtest_setup(item):
    if item.get_closest_marker("lab") and not LAB:
        pytest.skip("needs the lab; see docs/testing.md")
    if item.get_closest_marker("under_kubelet") and not UNDER_KUBELET:
        pytest.skip("runs in a phase of its own; see docs/testing.md")


def _forbid_skipping():
    report = yield
    if report.skipped and os.environ.get("NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"NO_SKIPS is set: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return (yield from _forbid_skipping())


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return (yield from _forbid_skipping())


@pytest.fixture
def serve(tmp_path):
    """Start `streamsrv serve` with the given flags, for this test alone."""
    numbers = itertools.count()
    with ExitStack() as stack:

        def start(*flags, folder=None, **options):
            folder = folder or tmp_path / f"server{next(numbers)}"
            return stack.enter_context(ServerProcess(folder, *flags, **options))

        yield start


@pytest.fixture
def installed(tmp_path):
    """A copy of the package for a test to alter, and the environment of a server that runs it."""
    package = tmp_path / "site/streamsrv"
    shutil.copytree(ROOT / "streamsrv", package)

    def edit(name, old, new):
        text = (package / name).read_text()
        assert old in text
        (package / name).write_text(text.replace(old, new))

    return edit, {"env": os.environ | {"PYTHONPATH": str(package.parent)}, "cwd": tmp_path}
