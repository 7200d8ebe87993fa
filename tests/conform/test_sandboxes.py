"""Through the API server, under streamsrv, a pod in gVisor does as well as one under runc."""

import pytest

from tests.streams.targets import FULL_SIZE, ONCE, on
from tests.support.tools import LAB
from .support import SCRATCH, outcomes

pytestmark = [pytest.mark.containerd, pytest.mark.slow]

QUICK = ["exit", "forward.half-close", "forward.reset", "lifetime.hang-up", "option"]


@on({"under-kubelet"}, ONCE)
def test_gvisor_differs_from_runc_only_as_the_manual_says(target):
    chosen = [] if FULL_SIZE else [f"--only={name}" for name in QUICK]
    found = {}
    for runtime in [None] * FULL_SIZE + ["gvisor"]:
        pod = target.start_pod("exec sleep inf", labels=SCRATCH, runtime_class=runtime, stdin=True)
        found[runtime] = outcomes(
            LAB / "admin.kubeconfig", f"--pod={pod}", "--timeout=60s", *chosen
        )
    gvisor, runc = found["gvisor"], found.get(None, {"pass": {}, "fail": {}})
    assert gvisor["fail"].keys() <= runc["fail"].keys()
    assert gvisor["pass"].keys() >= runc["pass"].keys() - {"process.signals"}
    assert {"forward.half-close", "lifetime.hang-up"} <= gvisor["pass"].keys()
