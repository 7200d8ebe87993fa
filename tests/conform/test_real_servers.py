"""The whole suite against streamsrv, and against the lab's API server and kubelet."""

import os

import pytest

from tests.streams.targets import ONCE, on
from tests.support.tools import LAB
from .support import SCRATCH, names, only, outcomes

pytestmark = [pytest.mark.lab, pytest.mark.slow]

# Robust checks that Kubernetes fails. Each fault can also be reproduced with kubectl alone.
KNOWN_FAULTS = {
    "output.slow-reader",
    "stdin.after-stdout-closed",
    "lifetime.hang-up",
    "lifetime.hang-up-terminal",
    "forward.quiet-refusal",
    "forward.stalled-neighbour",
}


@on({"process"}, ONCE)
def test_streamsrv_passes_as_an_api_server(target):
    pod = target.start_pod("exec sleep inf", labels=SCRATCH, stdin=True)
    found = outcomes(target.kubeconfig, f"--pod={pod}", "--timeout=60s")
    assert found["fail"] == {}
    kubelet_only = {"request.uid", "request.wrong-uid", "request.run"}
    assert set(found["skip"]) == {*kubelet_only, *names("cri"), "attach.input", "attach.resize"}


@on({"cri"}, ONCE)
@pytest.mark.full_size
def test_streamsrv_passes_as_a_kubelet(target):
    pod = target.start_pod("exec sh", labels=SCRATCH, stdin=True, tty=True)
    flags = f"--pod={pod}", "--dialect=kubelet", "--timeout=60s"
    found = outcomes(target.kubeconfig, *flags)
    assert found["fail"] == {}
    api_server_only = {"request.status-body", "request.default-container"}
    api_server_only |= {"logs.websocket", "logs.websocket-base64"}
    assert set(found["skip"]) - names("cri", "pod") == {*api_server_only, "attach.stderr"}


def run_on_kubernetes(target, level, *flags):
    """Run the checks of one level through the lab's API server and kubelet."""
    pod = target.start_pod("exec sleep inf")
    return outcomes(LAB / "admin.kubeconfig", f"--pod={pod}", *only(level), *flags)


@on({"cri"}, ONCE)
@pytest.mark.full_size
def test_kubernetes_fails_no_required_check(target):
    """These run apart from the robust checks, dozens of which start their execs at once.

    On a busy machine, a check that queues behind those in containerd uses up its timeout.
    """
    found = run_on_kubernetes(target, "required", "--timeout=60s")
    assert found["fail"] == {}
    assert len(found["pass"]) > 125


@on({"cri"}, ONCE)
@pytest.mark.full_size
def test_one_check_is_not_given_the_start_failure_of_another(target):
    """containerd mixes up the errors of commands that fail together, in most such runs."""
    pod = target.start_pod("exec sleep inf")
    both = ["--only=exit.missing-program", "--only=exit.not-executable"]
    for _ in range(5):
        found = outcomes(LAB / "admin.kubeconfig", f"--pod={pod}", *both)
        assert (len(found["pass"]), found["fail"]) == (2, {})


@pytest.mark.containerd
@on({"cri"}, ONCE)
@pytest.mark.full_size
def test_the_known_faults_of_kubernetes_are_found_and_our_extensions_skipped(target):
    found = run_on_kubernetes(target, "robust")
    assert set(found["fail"]) >= KNOWN_FAULTS
    assert set(found["skip"]) >= names("job", "option", "resumable")


@pytest.mark.containerd
@on({"cri"}, ONCE)
@pytest.mark.full_size
def test_whether_a_terminal_command_outlives_its_client_depends_on_containerd(target):
    """On containerd 2.1 it does only over WebSocket. On 1.6 it does over SPDY too."""
    name, pod = "lifetime.hang-up-terminal", target.start_pod("exec sleep inf")
    found = outcomes(LAB / "admin.kubeconfig", f"--pod={pod}", f"--only={name}")
    where = {"current": "over websocket: ", "old": ""}[os.environ["LAB_STACK"]]
    why = "expected the command and its child to end; saw it still running when 21 s had passed"
    assert found["fail"] == {name: where + why}
