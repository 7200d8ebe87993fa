"""`--dialect cri`, against containerd and against our own `--cri-listen`."""

import signal
import subprocess
import sys

import pytest

from tests.support.tools import ROOT, RUNTIME_ENDPOINT, STREAMSRV
from tests.support.waiting import wait_until
from .runtime import IMAGE, bare_runtime
from .support import by_outcome, names, only, run

pytestmark = [pytest.mark.lab, pytest.mark.containerd]


def flags(endpoint, image=IMAGE):
    return ["--dialect=cri", f"--runtime-endpoint={endpoint}", f"--image={image}"]


def outcomes(endpoint, *more):
    return by_outcome(run("conform", "--json", *flags(endpoint), *more))


@pytest.fixture
def runtime():
    with bare_runtime() as runtime:
        yield runtime
        assert runtime.containers == []


def relay(serve, runtime, **options):
    endpoint = f"{runtime.endpoint}.ours"
    ends = f"--runtime-endpoint={runtime.endpoint}", f"--cri-listen={endpoint}"
    serve("--runtime=cri", "--builtins", *ends, **options)
    return endpoint


@pytest.mark.slow
@pytest.mark.full_size
def test_containerd_fails_no_required_check(runtime):
    found = outcomes(runtime.endpoint, *only("required"), "--only=cri", "--timeout=60s")
    assert found["fail"] == {}
    assert len(found["pass"]) > 115
    assert set(found["pass"]) >= names("cri", "attach") - {"attach.output-only"}


def test_faults_of_containerd_are_found_even_without_a_cni_plugin():
    faults = {"stdin.after-stdout-closed", "websocket.fragments", "forward.quiet-refusal"}
    with bare_runtime(network=False) as runtime:
        chosen = [f"--only={name}" for name in (*faults, "forward.bulk")]
        found = outcomes(runtime.endpoint, *chosen, "--timeout=60s")
        assert (set(found["fail"]), set(found["pass"])) == (faults, {"forward.bulk"})
        assert runtime.containers == []


@pytest.mark.slow
@pytest.mark.full_size
def test_streamsrv_passes_as_a_runtime(runtime, serve):
    found = outcomes(relay(serve, runtime), "--timeout=60s")
    assert found["fail"] == {}
    assert set(found["pass"]) >= names("cri", "attach", "job", "option", "process", "tty")


def test_a_url_that_works_twice_is_found(runtime, serve):
    program = [sys.executable, "-m", "tests.conform.broken", "keeps_used_urls"]
    endpoint = relay(serve, runtime, program=program, cwd=ROOT)
    found = outcomes(endpoint, "--only=cri.url-used-twice", "--only=cri.url-unknown")
    assert (list(found["fail"]), list(found["pass"])) == (
        ["cri.url-used-twice"],
        ["cri.url-unknown"],
    )


@pytest.mark.parametrize("made", [1, 3], ids=["while starting", "while checking"])
def test_ctrl_c_leaves_nothing_in_the_runtime(runtime, made):
    argv = [*STREAMSRV, "conform", *flags(runtime.endpoint), "--only=cri.url-expired"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as suite:
        wait_until(lambda: len(runtime.containers) >= made)
        suite.send_signal(signal.SIGINT)
        assert (suite.wait(60), suite.stdout.read()) == (-signal.SIGINT, b"")


def test_an_image_that_cannot_be_had_is_named(runtime):
    done = run("conform", *flags(runtime.endpoint, "localhost/absent:lab"))
    assert (done.returncode, "localhost/absent:lab" in done.stderr) == (2, True), done.stderr


def test_a_check_that_fails_because_its_pod_was_stopped_is_no_finding(runtime):
    def with_the_session():
        return [each for each in runtime.containers if runtime.runs(each, "read -r word")]

    argv = [*STREAMSRV, "conform", *flags(runtime.endpoint), "--only=lifetime.idle"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as suite:
        [container] = wait_until(with_the_session)
        runtime.ctr("tasks", "kill", "--signal=KILL", container)
        report, errors = suite.communicate(timeout=60)
    assert (suite.returncode, report, "stopped the suite's pod" in errors) == (2, "", True), errors


@pytest.mark.disruptive  # other tests would see its pod
def test_a_kubelet_that_stops_the_sandbox_is_named():
    done = run("conform", *flags(RUNTIME_ENDPOINT), "--only=cri.url-expired")
    assert (done.returncode, "A kubelet does that" in done.stderr) == (2, True), done.stderr
