"""What "once" covers: how long a job's name lasts, and whose names and space a tenant can take."""

import json
import os
import signal

import pytest

from streamsrv import Client, StreamError
from tests.support.cutter import Cutter
from tests.support.kubectl import Kubectl
from tests.support.node import api
from tests.support.waiting import wait_until
from . import host
from .targets import LAB_PODS, ONCE, TRANSPORTS, manifest, on
from .test_job_ownership import expect_failure
from .test_jobs import Job
from .test_reconnect import cli_for

MiB = 2**20


def spooled(server):
    return sum(file.stat().st_size for file in server.state.glob("jobs/*/std*"))


def delete(target, pod):
    target.delete_pod(pod)
    wait_until(lambda: not api("GET", f"{LAB_PODS}/{pod}"), 60)


def make_anew(target, pod):
    delete(target, pod)
    target._create(manifest(pod, "sleep inf"))
    wait_until(lambda: not target.kubectl.run("exec", pod, "--", "true").returncode, 60)


@on({"cri"}, ONCE)
def test_a_name_outlives_its_pod(target):
    target.configure()
    pod = target.start_pod("sleep inf")
    quiet, loud, cut, desk = (Job(target, pod) for _ in range(4))
    quiet.run("touch /tmp/ran; exit 3")
    loud.run("touch /tmp/ran; echo out")
    cut.run(running := "touch /tmp/ran; sleep inf", "--detach")
    shell = desk.run_args("hostname; test -e /tmp/ran", streams=["-it"])
    assert target.kubectl.on_terminal(*shell).finish() == 0
    make_anew(target, pod)
    wait_until(lambda: not spooled(target.server))
    assert quiet.run("touch /tmp/ran; exit 3").returncode == 3
    expect_failure(loud.run("touch /tmp/ran; echo out"), "no longer kept", "exited with code 0")
    expect_failure(cut.run(running), "has failed")
    assert target.kubectl.on_terminal(*shell).finish() == 1  # it runs again, and nothing else has
    assert loud.do("rm").returncode == 0
    assert loud.run("echo anew").stdout == b"anew\n"


@on({"cri"}, ONCE)
@pytest.mark.full_size
def test_a_pod_that_is_deleted_during_a_reload_gives_up_its_output_and_later_its_names(target):
    target.configure("--job-retention=20s")
    pod, server = target.start_pod("sleep inf"), target.server
    Job(target, pod).run("echo out")
    holder = server.holder
    assert server.reload()
    wait_until(lambda: server.holder != holder)
    server.process.send_signal(signal.SIGSTOP)  # so that the next holder never sees the pod
    try:
        delete(target, pod)
    finally:
        server.process.send_signal(signal.SIGCONT)
    wait_until(lambda: b'pod_gone": "' in b"".join(map(read, server.state.glob("jobs/*/record"))))
    assert not spooled(server)
    wait_until(lambda: os.listdir(server.state / "jobs") == ["format"], 60)


def read(path):
    return path.read_bytes()


@on({"process", "under-kubelet"})
def test_pod_uid_refuses_any_other_pod(target):
    uid = target.kubectl.output("get", "pod", "sleeper", "-o=jsonpath={.metadata.uid}")
    job = Job(target)
    expect_failure(job.run("echo ran", "--pod-uid=other"), "--pod-uid", uid)
    expect_failure(target.run("streamsrv:run", "--pod-uid=other", "echo", "ran"), "--pod-uid")
    assert job.status is None
    assert job.run("echo ran", f"--pod-uid={uid}").stdout == b"ran\n"
    expect_failure(job.do("wait", "--pod-uid=other"), "--pod-uid")


@on({"cri"}, ONCE)
async def test_our_client_pins_the_pod_by_itself(target, tmp_path):
    pod, client = target.start_pod("sleep inf"), Client(target.kubeconfig)
    (listed,) = [each for each in await client.pods() if each.name == pod]
    cutter = target.enter_context(Cutter.before(target.kubeconfig, tmp_path))
    run = "exec", "-q", "--reconnect=2m", pod, "--", "sh", "-c", "echo up; sleep inf"
    resuming = cli_for(target, cutter.kubeconfig).start(*run)
    assert host.read_line(resuming.stdout) == b"up\n"
    resuming.send_signal(signal.SIGSTOP)
    make_anew(target, pod)
    resuming.send_signal(signal.SIGCONT)
    assert host.finish(resuming)[:2] == (1, b"")
    with pytest.raises(StreamError, match="--pod-uid"):
        await client.run(listed, ["true"], job="new")


def test_after_the_retention_the_output_goes_and_the_name_stays(target):
    target.configure("--job-retention=1s")
    (job := Job(target)).run(script := "echo out; exit 3")
    wait_until(lambda: not spooled(target.server))
    expect_failure(job.run(script), "no longer kept", "exited with code 3")
    assert (job.do("wait").returncode, job.status["kept_bytes"]) == (3, 0)
    job.do("rm")
    assert os.listdir(target.server.state / "jobs") == ["format"]


@on({"process", "cri"}, ONCE)
@pytest.mark.sampled
def test_a_pods_spool_stays_within_its_ephemeral_storage_limit(target):
    target.configure()
    pod = target.start_pod("sleep inf", resources={"limits": {"ephemeral-storage": "10Mi"}})
    jobs, script = [Job(target, pod) for _ in range(3)], "read go; cat /dev/zero"
    for job in jobs:
        job.start(script, "--detach", stdin=True).stdin.flush()
        wait_until(lambda job=job: job.status)
    for job in jobs:
        assert job.run(script, "--detach", input=b"go\n").returncode == 0
    wait_until(lambda: all(job.status["blocked"] for job in jobs))
    assert 9 * MiB < spooled(target.server) <= 10 * MiB
    expect_failure(Job(target, pod).run("true"), "ephemeral-storage")


@pytest.fixture
def tenants(serve, tmp_path):
    """Runs a built-in command in pod `a` or `b` of the namespace `greedy` or `modest`."""
    pods = [manifest(name, "sleep inf") for name in "abab"]
    for pod, namespace in zip(pods, ["greedy", "greedy", "modest", "modest"], strict=True):
        pod["metadata"]["namespace"] = namespace
    (path := tmp_path / "pods.yaml").write_text("\n---\n".join(map(json.dumps, pods)))
    server = serve(f"--pods={path}", f"--job-spool-total={16 * MiB}", "--max-jobs=8")
    kubectl = Kubectl(server.kubeconfig, TRANSPORTS[0])
    return lambda namespace, pod, *words: kubectl.run("exec", "-n", namespace, pod, "--", *words)


def test_a_namespace_cannot_take_anothers_share_of_space(tenants):
    for pod in "ab":
        tenants("greedy", pod, "streamsrv:run", "--detach", "cat", "/dev/zero")
    wait_until(lambda: b"spool full" in tenants("greedy", "a", "streamsrv:jobs").stdout)
    run = "streamsrv:run", "--job=x", "--detach", "head", "-c", str(3 * MiB), "/dev/zero"
    assert tenants("modest", "a", *run).returncode == 0
    assert tenants("modest", "a", "streamsrv:wait", "x").returncode == 0


def test_a_namespace_cannot_take_anothers_share_of_names(tenants):
    runs = [tenants("greedy", "ab"[n % 2], "streamsrv:run", "--detach", "true") for n in range(8)]
    assert [done.returncode for done in runs] == [0] * 4 + [1] * 4
    expect_failure(runs[-1], "namespace greedy", "--max-jobs")
    assert tenants("modest", "a", "streamsrv:run", "--detach", "true").returncode == 0
