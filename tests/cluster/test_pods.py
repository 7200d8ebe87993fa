import os

import pytest

from tests.support.node import NODE_IP, api, condition, unique
from tests.support.waiting import wait_until
from .support import (
    FOREVER,
    container,
    events,
    in_phase,
    main_status,
    manifest,
    start,
    wait_for_event,
)

pytestmark = pytest.mark.lab


def start_trapping(node, kubectl, *containers, **fields):
    """Start a pod, and wait until each of its shells has set its trap."""
    pod = node.wait_for_pod(name := start(node, *containers, **fields))
    count = len(pod["spec"]["containers"] + pod["spec"].get("initContainers", []))
    wait_until(lambda: kubectl.output("logs", name, "--all-containers").count("ready") == count)
    return name


def delete(node, name, grace):
    api("DELETE", f"{node.pods}/{name}", {"gracePeriodSeconds": grace})


def pid(pod):
    return int(main_status(pod)["containerID"].removeprefix("process://"))


def is_alive(pid):
    return os.path.exists(f"/proc/{pid}")


def test_a_pod_runs_and_leaves_nothing_when_deleted(node, kubectl):
    address = {"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    name = start(node, container('echo "at $IP"; sleep inf', env=[address]))
    pod = node.wait_for_pod(name)
    assert (pod["status"]["phase"], pod["status"]["podIP"]) == ("Running", NODE_IP)
    assert kubectl.run("exec", name, "--", "sh", "-c", "exit 7").returncode == 7
    assert wait_until(lambda: kubectl.output("logs", name)) == f"at {NODE_IP}\n"
    logs = node.server.state / "logs" / node.namespace
    assert list(logs.glob(f"{name}*"))

    kubectl.output("delete", "pod", name)
    assert not is_alive(pid(pod))
    wait_until(lambda: not list(logs.glob(f"{name}*")))
    wait_for_event(node, name, "Killing")
    assert [event["reason"] for event in events(node, name)] == ["Started", "Killing"]


@pytest.mark.parametrize(
    ("code", "phase", "event"), [(0, "Succeeded", "Completed"), (3, "Failed", "Failed")]
)
def test_a_finished_pod_has_its_exit_code_and_logs(node, kubectl, code, phase, event):
    name = start(node, container(f"echo done; exit {code}"), restartPolicy="Never")
    pod = node.wait_for_pod(name, in_phase(phase))
    assert main_status(pod)["state"]["terminated"]["exitCode"] == code
    assert condition(pod, "Ready") == "False"
    assert kubectl.output("logs", name) == "done\n"
    assert f"code {code}" in wait_for_event(node, name, event)["message"]


def test_a_crashing_container_is_restarted_and_its_events_are_counted(node):
    name = start(node, container(command=["no-such-program"]))
    assert "no-such-program" in wait_for_event(node, name, "Failed", count=2)["message"]
    wait_for_event(node, name, "BackOff", count=2)
    pod = node.wait_for_pod(name, lambda pod: main_status(pod)["restartCount"] > 0)
    assert main_status(pod)["state"]["waiting"]["reason"] == "CrashLoopBackOff"
    assert len(events(node, name)) == 2


def test_init_containers_run_first(node, tmp_path):
    gate = tmp_path / "gate"
    waiter = container(f"until [ -e {gate} ]; do sleep 0.1; done", "first")
    name = start(node, initContainers=[waiter])
    pod = node.wait_for_pod(name, lambda pod: condition(pod, "Initialized") == "False")
    assert pod["status"]["phase"] == "Pending"
    gate.touch()
    node.wait_for_pod(name)


def test_deletion_waits_for_the_pod_and_stops_its_sidecar_last(node, kubectl, tmp_path):
    gate, order = tmp_path / "gate", tmp_path / "order"
    slowly = f"echo term >> {order}; until [ -e {gate} ]; do sleep 0.1; done; echo main >> {order}"
    main = container(f"trap '{slowly}; exit' TERM; {FOREVER}")
    script = f"trap 'echo sidecar >> {order}; exit' TERM; {FOREVER}"
    sidecar = container(script, "sidecar", restartPolicy="Always")
    name = start_trapping(node, kubectl, main, initContainers=[sidecar])
    delete(node, name, grace=600)
    wait_until(order.exists)
    node.wait_for_pod(name, lambda pod: condition(pod, "Ready") == "False")
    assert kubectl.sh("echo still here", name) == "still here\n"
    gate.touch()
    wait_until(lambda: node.pod(name) is None)
    assert order.read_text().split() == ["term", "main", "sidecar"]


def test_a_second_deletion_shortens_the_grace_and_the_last_status_is_kept(node, kubectl):
    name = start_trapping(node, kubectl, container(f"trap '' TERM; {FOREVER}"))
    api("PATCH", f"{node.pods}/{name}", {"metadata": {"finalizers": ["example.com/hold"]}})
    delete(node, name, grace=600)
    wait_for_event(node, name, "Killing")
    delete(node, name, grace=1)
    pod = node.wait_for_pod(name, lambda pod: pod["metadata"]["deletionGracePeriodSeconds"] == 0)
    api("PATCH", f"{node.pods}/{name}", {"metadata": {"finalizers": None}})
    assert pod["status"]["phase"] == "Failed"
    assert main_status(pod)["state"]["terminated"]["exitCode"] == 137


def test_a_new_pod_may_take_the_name_of_one_deleted_by_force(node, kubectl):
    name = start_trapping(node, kubectl, container(f"trap '' TERM; {FOREVER}"))
    old = pid(node.pod(name))
    delete(node, name, grace=0)
    node.wait_for_pod(start(node, container("echo second; sleep inf"), name=name))
    assert not is_alive(old)
    assert wait_until(lambda: kubectl.output("logs", name)) == "second\n"
    assert b"not found" in kubectl.run("logs", "--previous", name).stderr


def test_active_deadline(node):
    pod = node.wait_for_pod(start(node, activeDeadlineSeconds=1), in_phase("Failed"))
    assert pod["status"]["reason"] == "DeadlineExceeded"
    assert not is_alive(pid(pod))


def test_an_unsupported_pod_waits_with_a_reason_until_it_is_deleted(node, kubectl, tmp_path):
    main = container(f"touch {tmp_path}/ran", volumeMounts=[{"name": "data", "mountPath": "/data"}])
    name = start(node, main, volumes=[{"name": "data", "emptyDir": {}}])
    status = node.wait_for_pod(name, lambda pod: "reason" in pod["status"])["status"]
    assert (status["phase"], status["reason"]) == ("Pending", "Unsupported")
    assert "spec.volumes, spec.containers[0].volumeMounts" in status["message"]
    assert wait_for_event(node, name, "Unsupported")["type"] == "Warning"
    assert kubectl.output("get", "pod", name, "--no-headers").split()[1:3] == ["0/1", "Unsupported"]
    kubectl.output("delete", "pod", name)
    assert not (tmp_path / "ran").exists()


def test_a_waiting_pod_has_its_active_deadline(node):
    name = start(node, container(command=[]), activeDeadlineSeconds=1)
    assert node.wait_for_pod(name, in_phase("Failed"))["status"]["reason"] == "DeadlineExceeded"


def test_limits_from_a_limitrange_do_not_stop_a_pod(node, create):
    namespace = create("/api/v1/namespaces", {"metadata": {"name": unique("limited")}})
    path = f"/api/v1/namespaces/{namespace['metadata']['name']}"
    limits = [{"type": "Container", "default": {"cpu": "1", "memory": "1Gi"}}]
    create(f"{path}/limitranges", {"metadata": {"name": "usual"}, "spec": {"limits": limits}})

    def pod(**fields):
        first = container("true", "first")
        body = manifest(container(**fields), initContainers=[first], nodeName=node.name)
        return f"{path}/pods/{create(f'{path}/pods', body)['metadata']['name']}"

    wait_until(
        lambda: "annotations" in api("POST", f"{path}/pods", manifest(), dryRun="All")["metadata"]
    )
    plain, asking = pod(), pod(resources={"limits": {"memory": "1Gi"}})
    wait_until(lambda: condition(api("GET", plain), "Ready") == "True")
    message = wait_until(lambda: api("GET", asking)["status"].get("message"))
    assert message.endswith("cannot provide spec.containers[0].resources")
    warnings = "reason=LimitsNotEnforced"
    [event] = wait_until(lambda: api("GET", f"{path}/events", fieldSelector=warnings)["items"])
    assert event["message"].endswith("cpu, memory")


def test_the_injected_token_volume_is_ignored(node):
    token = {"name": "kube-api-access-x7k2p"}
    mount = token | {"mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"}
    volume = token | {"projected": {"sources": [{"configMap": {"name": "kube-root-ca.crt"}}]}}
    node.wait_for_pod(start(node, container(volumeMounts=[mount]), volumes=[volume]))


def test_an_ephemeral_container_is_turned_down_and_the_pod_goes_on(node, kubectl):
    node.wait_for_pod(name := start(node))
    kubectl.output("debug", name, "--image=none", "--profile=general")
    pod = node.wait_for_pod(name, lambda pod: "ephemeralContainerStatuses" in pod["status"])
    [debugger] = pod["status"]["ephemeralContainerStatuses"]
    assert debugger["state"]["terminated"]["reason"] == "Unsupported"
    assert condition(pod, "Ready") == "True"


def test_after_a_crash_it_takes_up_each_pod_as_its_policy_says(new_node, tmp_path):
    node, runs = new_node, tmp_path / "runs"
    node.start()
    for name in ("always", "leaving", "forced"):
        node.create(manifest(name=name))
    start(node, container(f"echo run >> {runs}; sleep inf"), name="once", restartPolicy="Never")
    pids = [pid(node.wait_for_pod(name)) for name in ("always", "leaving", "forced", "once")]
    wait_until(runs.exists)
    node.server.process.kill()
    node.server.process.wait()
    delete(node, "leaving", grace=600)
    delete(node, "forced", grace=0)

    node.start()
    node.wait_for_pod("always", lambda pod: main_status(pod)["restartCount"] == 1)
    assert node.wait_for_pod("once", in_phase("Failed"))["status"]["reason"] == "NodeRestarted"
    wait_until(lambda: node.pod("leaving") is None)
    wait_until(lambda: not any(map(is_alive, pids)))
    assert runs.read_text() == "run\n"
    assert not list(node.server.state.glob("logs/*/forced*"))
