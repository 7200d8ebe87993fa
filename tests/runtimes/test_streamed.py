"""Containers that the server cannot enter, for which `--exec-via stream` stands."""

import pytest

from tests.client.support import Cli
from tests.streams import host
from .test_gvisor import BARE

pytestmark = pytest.mark.lab


def test_our_client_has_the_options_that_it_has_on_a_stock_node(serve):
    with Cli(serve("--runtime=cri", "--exec-via=stream").kubeconfig) as cli, host.Sleep() as child:
        script = f'echo "$PWD $A"; {child}; true'
        done = cli.run(
            "exec", "-w/tmp", "-eA=b", "--timeout=2s", "sleeper", "--", "sh", "-c", script
        )
        assert (done.returncode, done.stdout, child.pid) == (124, b"/tmp b\n", None)


def test_an_image_with_no_shell_has_jobs_that_can_be_ended(serve, connect, start_pod):
    pod, kubectl = start_pod(BARE), connect(serve("--runtime=cri", "--exec-via=stream"))

    def run(verb, *words):
        return kubectl.run("exec", pod, "--", f"streamsrv:{verb}", *words)

    assert b"--workdir needs sh in the image" in run("run", "--workdir=/", "/app/sleep", "0").stderr
    assert run("run", "--job=quick", "/app/sleep", "0").returncode == 0
    assert run("run", "--job=long", "--detach", "/app/sleep", "inf").returncode == 0
    assert b"cannot signal" in run("kill", "--signal=USR1", "long").stderr
    assert run("kill", "long").returncode == 0
    assert b"it may still run" in run("wait", "long").stderr
    assert run("rm", "long").returncode == 0


@pytest.mark.containerd  # CRI-O gives an exit code, as if the program had run
def test_a_missing_program_makes_no_job_in_an_image_with_no_shell(serve, connect, start_pod):
    pod, kubectl = start_pod(BARE), connect(serve("--runtime=cri", "--exec-via=stream"))
    assert b"not found" in kubectl.run("exec", pod, "--", "streamsrv:run", "--job=a", "nope").stderr
    assert kubectl.output("exec", pod, "--", "streamsrv:jobs", "--json").strip() == "[]"
