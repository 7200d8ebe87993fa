"""A quick set of programs on both nodes. `python -m tests.differential` runs as many as asked."""

import pytest

from tests.support.tools import ROOT
from .comparing import SAME, UNINTENDED, compare, judge
from .endings import late_child
from .generator import KINDS, generate, programs
from .habits import HABITS, INPUT_HABITS
from .intended import INTENDED
from .nodes import on_stock, on_streamsrv

QUICK = programs(3 * len(KINDS))


@pytest.mark.lab
@pytest.mark.disruptive
def test_only_the_intended_differences_show():
    _, failures = compare(QUICK, on_stock(QUICK), on_streamsrv(QUICK))
    assert not failures, "\n\n".join(failures)


@pytest.mark.lab
@pytest.mark.containerd
@pytest.mark.disruptive
def test_only_the_intended_differences_show_in_gvisor():
    each_ending = programs(len(KINDS), kind="gvisor")
    outcomes = on_stock(each_ending, "gvisor"), on_streamsrv(each_ending, kind="gvisor")
    _, failures = compare(each_ending, *outcomes)
    assert not failures, "\n\n".join(failures)


@pytest.mark.lab
@pytest.mark.disruptive
def test_a_server_that_cuts_late_output_is_caught():
    late = [p for p in programs(120) if late_child in p.habits and "sleep 4" in str(p)]
    cut = on_streamsrv(late, "--drain-timeout=1s")
    _, failures = compare(late, [p.truth for p in late], cut)
    assert any("  stdout\n" in failure or "  stderr\n" in failure for failure in failures)


def test_the_quick_set_has_every_habit():
    assert {habit for p in QUICK for habit in p.habits} >= {*HABITS, *INPUT_HABITS}
    assert any(p.leaves_input_unread for p in QUICK)


def test_a_seed_always_gives_the_same_program():
    assert str(generate(5)) == str(QUICK[5])


@pytest.mark.parametrize("change", [{"stdout": b"?"}, {"exit": 99}, {"process sleep 1": True}])
def test_no_intended_difference_excuses_another(change):
    for p in QUICK:
        wrong = p.truth | change
        assert judge(p, p.truth, p.truth) == {SAME}
        assert judge(p, wrong, p.truth) == {UNINTENDED}
        assert judge(p, p.truth, wrong) == {UNINTENDED}
        assert judge(p, wrong, wrong) == {UNINTENDED}


def test_the_manual_lists_exactly_the_intended_differences():
    manual = (ROOT / "docs/kubelet.md").read_text()
    section = manual.split("\n## What changes for your users\n")[1].split("\n## ")[0]
    rows = [line for line in section.splitlines() if line.startswith("| ")][1:]
    assert rows == [f"| {d.name} | {d.statement} |" for d in INTENDED]
