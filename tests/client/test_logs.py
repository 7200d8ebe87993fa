"""`streamsrv logs` with selectors, prefixes and cuts."""

import os
import random
from contextlib import ExitStack

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from streamsrv import StreamError, sync
from streamsrv.client.logs.cursor import LogComplaint, LogCursor
from streamsrv.client.logs.wholeness import WholeLog
from streamsrv.protocols import crilog
from tests.streams.host import read_line
from tests.streams.targets import LAB_PODS, manifest
from tests.support.cutter import Cutter
from tests.support.kubectl import Kubectl
from tests.support.lab import stopped
from tests.support.node import api, unique
from tests.support.tools import LAB
from tests.support.waiting import wait_until
from .support import Cli

EPOCH = 1_700_000_000 * 10**9


@pytest.fixture
def create():
    """Creates a pod on the lab's stock node."""
    with ExitStack() as stack:

        def create(script, label="", name=None, **spec):
            pod = manifest(name := name or unique("logs"), script)
            pod["metadata"]["labels"] = {"app": label}
            pod["spec"] |= {"nodeName": "real", "restartPolicy": "Never", **spec}
            api("POST", LAB_PODS, pod)
            stack.callback(api, "DELETE", f"{LAB_PODS}/{name}")
            return name

        yield create


@given(
    st.lists(st.tuples(st.sampled_from([0, 0, 1, -1, 10**8, 10**9]), st.sampled_from("ab"))),
    st.lists(st.integers(0, 30)),
)
def test_a_cursor_passes_each_line_once_wherever_the_cuts_are(steps, cuts):
    log, time, used = [], EPOCH, set()
    for step, text in steps:
        time += step * 1000
        while step and time in used:  # a time that is left does not come back
            time += 1
        used.add(time)
        log.append((time, crilog.format_time(time) + b" %s\n" % text.encode()))
    cursor, passed = LogCursor(keep_timestamps=True), b""
    for cut in *cuts, len(log):
        since = crilog.parse_time((cursor.rewind(same_run=True) or "").encode()) or 0
        passed += cursor.filter(b"".join([line for time, line in log if time >= since][:cut]))
    assert (passed, cursor.has_gap) == (b"".join(line for _, line in log), False)


def test_a_cursor_notices_a_rotation_and_a_kubelets_complaint():
    cursor = LogCursor(keep_timestamps=False)
    assert cursor.filter(b"2030-01-01T01:00:05.5+01:00 one\n") == b"one\n"
    assert cursor.rewind(same_run=True) == "2030-01-01T00:00:04Z"
    assert (cursor.filter(b"2030-01-01T00:00:09Z nine\n"), cursor.has_gap) == (b"nine\n", True)
    with pytest.raises(LogComplaint, match="unable to retrieve"):
        cursor.filter(b"unable to retrieve container logs for containerd://1")


@pytest.mark.parametrize("where", ["ours", pytest.param("stock", marks=pytest.mark.lab)])
@pytest.mark.sampled
def test_reconnect_loses_and_repeats_no_line(request, serve, tmp_path, where):
    script = "for i in $(seq 80); do seq ${i}00 ${i}29; yes same | head -20; sleep 0.1; done; "
    script += "printf end"
    if where == "stock":
        kubeconfig, pod = LAB / "admin.kubeconfig", request.getfixturevalue("create")(script)
    else:
        (spec := manifest(pod := "writer", script))["spec"]["restartPolicy"] = "Never"
        (tmp_path / "pod.yaml").write_text(yaml.safe_dump(spec))
        kubeconfig = serve("--pods", tmp_path / "pod.yaml").kubeconfig
    chance = random.Random(1)
    with (
        Cutter.before(kubeconfig, tmp_path, allowance=lambda: chance.randrange(100_000)) as cutter,
        Cli(cutter.kubeconfig) as cli,
    ):
        with Cli(kubeconfig) as direct:
            direct.output("logs", "--pod-running-timeout=1m", pod)
        done = cli.run("logs", "-f", "--reconnect=1m", pod, timeout=120)
    lines = [[*range(i * 100, i * 100 + 30), *["same"] * 20] for i in range(1, 81)]
    expected = "".join(f"{line}\n" for group in lines for line in group) + "end"
    assert (done.returncode, done.stdout.decode().rstrip()) == (0, expected), done.stderr
    assert b"reconnecting" in done.stderr


@pytest.mark.parametrize("tail", [0, 2])
@pytest.mark.sampled
def test_a_silent_link_is_noticed_and_a_tail_is_not_repeated(fake_cluster, tmp_path, tail):
    fake_cluster.script_logs("same\n" * 5)
    with Cutter.before(fake_cluster.kubeconfig, tmp_path) as cutter, Cli(cutter.kubeconfig) as cli:
        flags = f"--tail={tail}", "--reconnect=4s", "--request-timeout=3s"
        follower = cli.start("logs", "-f", *flags, "demo", bufsize=0)
        wait_until(lambda: cutter.connections >= 5)  # the pod twice, the tail, the pod, the log
        cutter.silence_open_connections()
        fake_cluster.script_logs("new\n")
        lines = [read_line(follower.stdout) for _ in range(tail + 1)]
        assert lines == [b"same\n"] * tail + [b"new\n"]
        if tail:  # this time, the request has surely been answered
            cutter.silence_open_connections()
            fake_cluster.script_logs("newer\n")
            assert read_line(follower.stdout) == b"newer\n"
        fake_cluster.stop_pod()
        assert (follower.stdout.read(), follower.wait(30)) == (b"", 0)


def test_giving_up_and_not_reconnecting_are_loud(fake_cluster, tmp_path):
    fake_cluster.script_logs("line\n" * 10_000)
    with Cutter.before(fake_cluster.kubeconfig, tmp_path, allowance=lambda: 30_000) as cutter:
        client = sync.Client(cutter.kubeconfig)
        for reconnect, why in (None, "connection was lost"), (1, "could not reconnect within 1 s"):
            with pytest.raises(StreamError, match=why):
                list(client.logs("demo", follow=True, reconnect=reconnect))


def test_selectors_and_prefixes_are_as_in_kubectl(fake_cluster, fake_cli):
    for pod in "web-1", "web-2":
        fake_cluster.add_pod(pod, containers=["main", "proxy"], labels={"app": "web"})
        fake_cluster.script_logs("".join(f"{pod} {n}\n" for n in range(12)), pod=pod)
        fake_cluster.script_logs("a\rb\n\n", pod=pod, container="proxy")
    kubectl = Kubectl(fake_cluster.kubeconfig)
    for flags in (
        "-l app=web",
        "-l app=web --tail=-1 --all-containers --prefix",
        "-l app=web -c proxy --timestamps --prefix",
        "web-1 --all-containers",
        "web-1 --prefix",
    ):
        ours, theirs = (each.output("logs", *flags.split()) for each in (fake_cli, kubectl))
        assert sorted(ours.split("\n")) == sorted(theirs.split("\n")) and ours
    done = fake_cli.run("logs", "-l", "app!=none", "-c", "proxy")
    assert (done.returncode, done.stdout.count(b"a\rb"), b"demo" in done.stderr) == (1, 2, True)
    assert "either a pod" in fake_cli.error("logs")
    assert "--max-log-requests" in fake_cli.error("logs", "-flapp=web", "--max-log-requests=1")


def test_following_a_selector_on_our_server(fake_cluster, fake_cli):
    follower = fake_cli.start("logs", "-f", "--prefix", "-l", "app=web", bufsize=0)
    assert b"waiting" in read_line(follower.stderr)
    for pod in "web-1", "web-2":
        fake_cluster.add_pod(pod, labels={"app": "web"})
        fake_cluster.script_logs("line\n" * 12, pod=pod)
        assert {read_line(follower.stdout) for _ in range(12)} == {
            b"[pod/%s/main] line\n" % pod.encode()
        }
        fake_cluster.stop_pod(pod)


@pytest.mark.lab
def test_following_a_selector_picks_up_new_pods_and_restarts(create, lab_cli):
    label, idle = unique("app"), "trap exit TERM; sleep inf & wait"
    old = create(f"seq 20; {idle}", label)
    wait_until(lambda: lab_cli.run("logs", old).stdout.endswith(b"20\n"), 90)
    follower = lab_cli.start("logs", "-f", "--prefix", "--tail=1", f"-lapp={label}", bufsize=0)

    def expect(pod, *lines):
        for line in lines:
            assert read_line(follower.stdout).decode() == f"[pod/{pod}/main] {line}\n"

    expect(old, 20)
    api("DELETE", f"{LAB_PODS}/{old}")
    script = "seq 2; until [ -e /tmp/go ]; do sleep 0.1; done; echo last; exit 1"
    expect(new := create(script, label, restartPolicy="Always"), 1, 2)
    lab_cli.run("exec", "--pod-running-timeout=1m", new, "--", "touch", "/tmp/go")
    expect(new, "last", 1, 2)
    assert follower.poll() is None


def stamped(*lines):
    return b"".join(crilog.format_time(EPOCH + at) + b" " + text for at, text in lines)


def passed_on(witness, data, size):
    whole = WholeLog(witness, keep_timestamps=False)
    pieces = [data[start : start + size] for start in range(0, len(data), size)]
    return b"".join(map(whole.filter, [*pieces, b""]))


@given(
    st.lists(st.sampled_from([b"y\n", b"\n", b"x" * 400 + b"\n", stamped((9, b"in a line\n"))])),
    st.sampled_from([b"", b"unfinished"]),
    st.integers(1, 500),
    st.data(),
)
def test_a_log_is_whole_only_if_it_reaches_its_witness(texts, last, size, data):
    lines = [*enumerate(filter(None, [*texts, last]))]
    log, witness = stamped(*lines), stamped(*lines[-3:])
    assert passed_on(witness, log, size) == b"".join(texts) + last
    if log:
        with pytest.raises(StreamError, match="cut short"):
            passed_on(witness, log[: data.draw(st.integers(0, len(log) - 1))], size)


def test_a_witness_may_begin_within_a_line_or_lie_before_the_log():
    piece = b"end of a long line\n"
    assert passed_on(stamped((5, piece)), stamped((1, b"the " + piece)), 7) == b"the " + piece
    assert passed_on(stamped((1, b"old\n")), stamped((2, b"new\n")), 7) == b"new\n"


@pytest.mark.lab
def test_waiting_for_an_init_container_while_its_pod_is_pending(lab_cli, create):
    init = manifest("", "echo begun; sleep inf")["spec"]["containers"][0] | {"name": "init"}
    name = create("true", initContainers=[init])
    follower = lab_cli.start("logs", "-f", "-c", "init", "--pod-running-timeout=2m", name)
    assert follower.stdout.readline() == b"begun\n"
    assert "main in" in lab_cli.error("logs", "-c", "main", "--pod-running-timeout=100ms", name)


@pytest.mark.lab
@pytest.mark.disruptive
def test_losing_the_node_is_no_success(lab_cli, create):
    """The kubelet takes seconds for this log, and the readers are stalled until it has stopped."""
    name = create("seq 200000; echo done > /done; sleep inf")
    wait_until(lambda: lab_cli.run("exec", name, "--", "cat", "/done").stdout, 90)
    whole = b"".join(b"%d\n" % number for number in range(1, 200_001))
    wait_until(lambda: lab_cli.output("logs", "--tail=1", name) == "200000\n")
    endless = lab_cli.start("exec", name, "--", "yes")
    plain, resuming = lab_cli.start("logs", name), lab_cli.start("logs", "--reconnect=2m", name)
    firsts = [os.read(client.stdout.fileno(), 1) for client in (endless, plain, resuming)]
    with stopped("kubelet"):
        endless.communicate(timeout=60)
        short, why = plain.communicate(timeout=60)
    assert (endless.returncode, plain.returncode) == (1, 1), len(short)
    assert b"cut short" in why and whole.startswith(firsts[1] + short)
    rest, notices = resuming.communicate(timeout=150)
    assert (resuming.returncode, firsts[2] + rest == whole) == (0, True), notices
