"""Workloads, through the lab's real controllers and scheduler."""

import json
import re
import sys
from pathlib import Path

import pytest
import yaml

from streamsrv.server.cluster.registration import TAINT
from streamsrv.server.unix.members import find_members
from tests.support.node import api, condition, unique
from tests.support.tools import ROOT
from tests.support.waiting import wait_until
from .support import QUICK, container, events, main_status, wait_for_event

pytestmark = pytest.mark.lab

UNSUPPORTED = {"volumes": [{"name": "data", "emptyDir": {}}]}


class Workload:
    """A controller's object, whose pods can be scheduled only on `node`."""

    def __init__(self, node, kind, main, pod=None, **spec):
        self.node, self.name, self.uids = node, unique(kind.lower()), set()
        labels = {"app": self.name}
        template = {
            "containers": [main],
            "terminationGracePeriodSeconds": 1,
            "nodeSelector": {"kubernetes.io/hostname": node.name},
            "tolerations": [TAINT],
            "restartPolicy": "Never" if kind.endswith("Job") else "Always",
            **(pod or {}),
        }
        spec["template"] = {"metadata": {"labels": labels}, "spec": template}
        if kind == "CronJob":
            spec = {"schedule": "@yearly", "suspend": True, "jobTemplate": {"spec": spec}}
        elif kind != "Job":
            spec["selector"] = {"matchLabels": labels}
        group = "batch" if kind.endswith("Job") else "apps"
        collection = f"/apis/{group}/v1/namespaces/{node.namespace}/{kind.lower()}s"
        api("POST", collection, {"metadata": {"name": self.name}, "spec": spec})
        self.path = f"{collection}/{self.name}"

    def pods(self):
        pods = api("GET", self.node.pods, labelSelector=f"app={self.name}")["items"]
        self.uids |= {pod["metadata"]["uid"] for pod in pods}
        return pods

    def wait(self, holds):
        try:
            return wait_until(lambda: holds(now := api("GET", self.path)) and now, 120)
        except AssertionError:
            raise AssertionError(json.dumps([api("GET", self.path), self.pods()])) from None

    def wait_for_status(self, **fields):
        def holds(now):
            is_current = now["status"].get("observedGeneration") == now["metadata"]["generation"]
            return is_current and all(now["status"].get(k, 0) == v for k, v in fields.items())

        return self.wait(holds)

    def wait_for_condition(self, kind):
        return self.wait(lambda now: condition(now, kind) == "True")["status"]

    def change(self, **pod):
        """Patch the template, and return the name of the first pod that is made from it."""
        old = names(self.pods())
        api("PATCH", self.path, {"spec": {"template": {"spec": pod}}})
        return wait_until(lambda: names(self.pods()) - old, 60).pop()

    def delete(self):
        """Delete it, and check that nothing of its pods is left on the node."""
        self.pods()
        api("DELETE", self.path, {"propagationPolicy": "Background"})
        wait_until(lambda: not self.pods(), 120)
        assert self.uids
        for uid in self.uids:
            wait_until(lambda uid=uid: not list(self.node.server.state.glob(f"logs/*/*_{uid}")))
            wait_until(lambda uid=uid: not find_members((), f"STREAMSRV_POD_UID={uid}"))


def names(pods):
    return {pod["metadata"]["name"] for pod in pods}


def test_a_new_pod_is_not_ready_by_the_socket_of_the_pod_that_it_replaces(node, port):
    probe = {"tcpSocket": {"port": port}, **QUICK}
    web = container(f"exec busybox httpd -f -p 127.0.0.1:{port}", readinessProbe=probe)
    deployment = Workload(node, "Deployment", web)
    deployment.wait_for_status(availableReplicas=1)
    [old] = names(deployment.pods())

    broken = deployment.change(containers=[container("sleep inf")])
    assert "not by a process of this pod" in wait_for_event(node, broken, "Unhealthy", 2)["message"]
    assert [condition(node.pod(name), "Ready") for name in (old, broken)] == ["True", "False"]

    # With no surge, the old pod makes way for the new one.
    strategy = {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
    api("PATCH", deployment.path, {"spec": {"strategy": strategy}})
    deployment.change(containers=[web | {"image": "newer"}])
    deployment.wait_for_status(replicas=1, updatedReplicas=1, availableReplicas=1)
    deployment.delete()


def test_pods_that_share_a_port_are_each_judged_by_their_own_answers(node, port, tmp_path):
    def version(name):
        (folder := tmp_path / name).mkdir()
        (folder / "answered").touch()
        probe = {"httpGet": {"port": port, "path": "/healthy"}, **QUICK}
        command = [sys.executable, str(Path(__file__).with_name("web.py")), str(port), str(folder)]
        return container(command=command, readinessProbe=probe)

    def refusals(pod):  # other events name the port, whose digits may be 404 too
        return [each["message"] for each in events(node, pod) if "status 404" in each["message"]]

    healthy = version("old")
    (tmp_path / "old/healthy").touch()  # before it starts, so that it never answers 404 itself
    deployment = Workload(node, "Deployment", healthy)
    deployment.wait_for_status(availableReplicas=1)
    [old] = names(deployment.pods())

    new = deployment.change(containers=[version("new")])
    wait_until(lambda: (tmp_path / "new/answered").read_text().count("404") >= 5, 60)
    assert [condition(node.pod(name), "Ready") for name in (old, new)] == ["True", "False"]
    wait_until(lambda: refusals(new))
    assert refusals(old) == []

    (tmp_path / "new/healthy").touch()
    wait_until(lambda: names(deployment.pods()) == {new}, 60)
    deployment.delete()


def test_a_statefulset_rolls_out_and_is_updated(node, kubectl):
    main = container('echo "$HOSTNAME 1"; sleep inf')
    members = Workload(node, "StatefulSet", main, replicas=2, serviceName="members")
    members.wait_for_status(readyReplicas=2)
    members.pods()
    newer = {"containers": [container('echo "$HOSTNAME 2"; sleep inf')]}
    api("PATCH", members.path, {"spec": {"template": {"spec": newer}}})
    members.wait_for_status(readyReplicas=2, updatedReplicas=2)
    for name in (f"{members.name}-0", f"{members.name}-1"):
        assert wait_until(lambda name=name: kubectl.output("logs", name)) == f"{name} 2\n"
    members.delete()


def test_a_daemonset_rolls_out_and_is_updated(node):
    daemons = Workload(node, "DaemonSet", container())
    daemons.wait_for_status(numberAvailable=1)
    new = daemons.change(containers=[container(image="newer")])
    daemons.wait_for_status(numberAvailable=1, updatedNumberScheduled=1)
    assert names(daemons.pods()) == {new}
    daemons.delete()


def test_the_manuals_selector_keeps_away_a_daemonset_that_tolerates_everything(node):
    pod = UNSUPPORTED | {"tolerations": [{"operator": "Exists"}]}
    daemons = Workload(node, "DaemonSet", container(), pod)
    daemons.wait_for_status(desiredNumberScheduled=1, currentNumberScheduled=1, numberUnavailable=1)
    wait_for_event(node, names(daemons.pods()).pop(), "Unsupported")

    [patch] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/cluster.md").read_text(), re.DOTALL)
    api("PATCH", daemons.path, yaml.safe_load(patch))
    daemons.wait_for_status(desiredNumberScheduled=0, numberUnavailable=0)
    wait_until(lambda: not daemons.pods())
    daemons.delete()


def test_an_indexed_job_completes(node, tmp_path):
    main = container(f'echo "$JOB_COMPLETION_INDEX $HOSTNAME" >> {tmp_path}/done')
    job = Workload(node, "Job", main, completionMode="Indexed", completions=3, parallelism=2)
    assert job.wait_for_condition("Complete")["completedIndexes"] == "0-2"
    lines = sorted((tmp_path / "done").read_text().splitlines())
    assert lines == [f"{index} {job.name}-{index}" for index in range(3)]
    job.delete()


@pytest.mark.parametrize(
    ("main", "pod", "spec", "reason"),
    [
        (container("exit 3"), {}, {"backoffLimit": 0}, "BackoffLimitExceeded"),
        (container(command=["no-such-program"]), {}, {"backoffLimit": 0}, "BackoffLimitExceeded"),
        (
            container("exit 3"),
            {"restartPolicy": "OnFailure"},
            {"backoffLimit": 2},
            "BackoffLimitExceeded",
        ),
        (container(), {}, {"activeDeadlineSeconds": 3}, "DeadlineExceeded"),
        (container(), UNSUPPORTED, {"activeDeadlineSeconds": 3}, "DeadlineExceeded"),
    ],
    ids=["exit code", "no program", "restarts", "deadline", "deadline while waiting"],
)
@pytest.mark.sampled
def test_a_job_fails_with_one_pod(node, main, pod, spec, reason):
    job = Workload(node, "Job", main, pod, **spec)
    job.wait(lambda now: job.pods() or condition(now, "Failed"))
    status = job.wait_for_condition("Failed")
    assert {c["reason"] for c in status["conditions"]} == {reason}
    assert status["failed"] == 1
    job.delete()


def test_a_cronjobs_job_completes(node, kubectl):
    cron = Workload(node, "CronJob", container("echo tick"))
    kubectl.output("create", "job", cron.name, f"--from=cronjob/{cron.name}")
    kubectl.output("wait", "--for=condition=Complete", f"job/{cron.name}", "--timeout=50s")
    assert kubectl.output("logs", f"job/{cron.name}") == "tick\n"
    cron.delete()


SECRET = {"name": "A", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}
# Each is a container, other fields of its pod, why it waits, and a part of an event's message.
CANNOT_RUN = [
    (container(), UNSUPPORTED, "Unsupported", "spec.volumes"),
    (container(command=[]), {}, "Unsupported", "containers[0].command"),
    (container(env=[SECRET]), {}, "Unsupported", "env[0].valueFrom"),
    (container(env=[{"name": "A", "value": "\0"}]), {}, "Unsupported", "env[0].value"),
    (container(command=["no-such-program"]), {}, "CrashLoopBackOff", "no-such-program"),
    (container(workingDir="/no/such/folder"), {}, "CrashLoopBackOff", "/no/such/folder"),
    (container(), {"initContainers": [container("exit 3", "first")]}, "PodInitializing", "code 3"),
]


def test_a_pod_that_cannot_run_is_not_replaced(node):
    sets = [Workload(node, "ReplicaSet", main, pod) for main, pod, *_ in CANNOT_RUN]
    for replicas, (*_, reason, message) in zip(sets, CANNOT_RUN, strict=True):
        [name] = names(wait_until(replicas.pods))

        def waits(pod, reason=reason):
            return main_status(pod)["state"].get("waiting", {}).get("reason") == reason

        assert node.wait_for_pod(name, waits)["status"]["phase"] in ("Pending", "Running")
        event = wait_for_event(node, name, reason if reason == "Unsupported" else "Failed")
        assert message in event["message"]
    for replicas in sets:
        replicas.delete()
        assert len(replicas.uids) == 1
