"""The whole suite against streamsrv, and against the lab's API server and kubelet."""

import pytest

from streamsrv.conform.checks import CHECKS
from tests.streams.targets import ONCE, on
from tests.support.tools import LAB

from .support import SCRATCH, outcomes

pytestmark = [pytest.mark.lab, pytest.mark.slow]

# Each of these can be seen with kubectl alone.
KNOWN_FAULTS = {
    "output.slow-reader",
    "stdin.after-stdout-closed",
    "lifetime.hang-up",
    "lifetime.hang-up-terminal",
    "lifetime.output-held-open",
    "forward.quiet-refusal",
    "forward.stalled-neighbour",
}


@on({"process"}, ONCE)
def test_streamsrv_passes_as_an_api_server(target):
    pod = target.start_pod("exec sleep inf", labels=SCRATCH, stdin=True)
    found = outcomes(target.kubeconfig, f"--pod={pod}", "--timeout=60s")
    assert found["fail"] == {}
    kubelet_only = {"request.uid", "request.wrong-uid", "request.run"}
    assert set(found["skip"]) == {*kubelet_only, "attach.input", "attach.resize"}


@on({"cri"}, ONCE)
def test_streamsrv_passes_as_a_kubelet(target):
    pod = target.start_pod("exec sh", labels=SCRATCH, stdin=True, tty=True)
    found = outcomes(target.kubeconfig, f"--pod={pod}", "--dialect=kubelet", "--timeout=60s")
    assert found["fail"] == {}
    api_server_only = {"request.status-body", "request.default-container"}
    api_server_only |= {"logs.websocket", "logs.websocket-base64"}
    assert set(found["skip"]) == {*api_server_only, "attach.stderr"}


@on({"cri"}, ONCE)
def test_the_faults_of_the_kubelet_are_found_and_nothing_required_fails(target):
    pod = target.start_pod("exec sleep inf")
    found = outcomes(LAB / "admin.kubeconfig", f"--pod={pod}")
    assert set(found["fail"]) >= KNOWN_FAULTS
    required = {check.name for check in CHECKS if check.level == "required"}
    assert {name: why for name, why in found["fail"].items() if name in required} == {}
    assert len(required & set(found["pass"])) > 140
