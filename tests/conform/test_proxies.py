"""Behind real proxies: a right set-up raises no alarm, and a wrong one gets a hint."""

import sys

import pytest

from tests.streams.targets import FULL_SIZE
from tests.support.server import PODS
from tests.support.tools import ROOT
from .proxies import proxy
from .support import conform, only, outcomes

pytestmark = pytest.mark.lab

NO_UPGRADE = {
    "nginx": ("proxy_set_header Upgrade $http_upgrade;", ""),
    "haproxy": ("listen streams", "listen streams\n  http-request del-header Upgrade"),
}
SHORT_TIMEOUTS = {
    "nginx": ("proxy_read_timeout 4h", "proxy_read_timeout 15s"),
    "haproxy": ("4h", "15s"),
}
each_proxy = pytest.mark.parametrize("name", ["nginx", "haproxy"])


@each_proxy
@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.full_size
def test_a_right_set_up_fails_no_required_check(target, tmp_path, name):
    pod = target.start_pod("exec sleep inf")
    with proxy(name, target.kubeconfig, tmp_path / name) as kubeconfig:
        chosen = [] if FULL_SIZE else only("required")
        found = outcomes(kubeconfig, f"--pod={pod}", "--timeout=60s", *chosen)
    assert found["fail"] == {}
    assert len(found["pass"]) > 135
    # nginx does not offer WebSocket over HTTP/2, which is a refusal and no fault.
    assert "version.exec.v5.h2" in found["skip" if name == "nginx" else "pass"]


@each_proxy
def test_an_upgrade_that_is_not_passed_on(target, tmp_path, name):
    with proxy(name, target.kubeconfig, tmp_path / name, NO_UPGRADE[name]) as kubeconfig:
        done = conform(kubeconfig, "--pod=sleeper")
    assert done.returncode == 2
    assert "likely cause: a proxy does not pass on the Upgrade" in done.stderr


@each_proxy
@pytest.mark.sampled
@pytest.mark.full_size
def test_a_short_idle_timeout(serve, tmp_path, name):
    program = [sys.executable, "-m", "tests.conform.broken", "never_pings"]  # like a kubelet
    server = serve(f"--pods={PODS}", program=program, cwd=ROOT)
    idle = ["lifetime.idle", "logs.quiet-follow"]
    with proxy(name, server.kubeconfig, tmp_path / name, SHORT_TIMEOUTS[name]) as kubeconfig:
        found = outcomes(kubeconfig, "--pod=sleeper", *(f"--only={check}" for check in idle))
    assert list(found["fail"]) == idle
    for detail in found["fail"].values():
        assert "likely cause: a proxy's idle timeout" in detail


@pytest.mark.full_size
def test_buffered_logs(target, tmp_path):
    pod, buffering = target.start_pod("exec sleep inf"), ("buffering off", "buffering on")
    with proxy("nginx", target.kubeconfig, tmp_path / "nginx", buffering) as kubeconfig:
        done = conform(kubeconfig, f"--pod={pod}", "--only=logs.follow", "--timeout=30s")
    assert done.returncode == 1
    assert "likely cause: a proxy buffers the response" in done.stdout
