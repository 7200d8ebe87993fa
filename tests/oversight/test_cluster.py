"""`streamsrv sessions` through a real API server, to pods that stand in for the chart's agents.

They have its labels, and reach a server as its annotation has them do. `make vm-test` has the
agents themselves.
"""

import json

import pytest

from tests.client.support import Cli
from tests.server.observing import json_lines
from tests.support.kubectl import Kubectl
from tests.support.node import api, registered_node
from tests.support.server import PODS
from tests.support.tools import STREAMSRV
from tests.support.waiting import wait_until

LABELS = {"app.kubernetes.io/name": "streamsrv", "app.kubernetes.io/component": "agent"}


@pytest.mark.lab
def test_every_node_is_asked_and_a_silent_one_is_named(tmp_path):
    log, casts = tmp_path / "audit.jsonl", tmp_path / "casts"
    with registered_node(tmp_path, f"--audit-log={log}", f"--record-dir={casts}") as node:
        (tmp_path / "relay.adm").symlink_to(node.server.state / "admin.sock")
        command = [*STREAMSRV, "sessions", "answer", f"--cri-listen={tmp_path}/relay.sock"]
        metadata = {
            "labels": LABELS,
            "annotations": {"streamsrv/sessions-command": json.dumps(command)},
        }
        spec = {"containers": [{"name": "agent", "image": "none", "command": ["sleep", "inf"]}]}
        with (
            Cli(node.kubeconfig, "sessions", "-n", node.namespace) as cli,
            Kubectl(node.kubeconfig) as kubectl,
        ):
            assert "no pods of streamsrv's chart" in cli.error("list")
            node.create({"metadata": metadata | {"name": "agent"}, "spec": spec})
            node.run_pods(PODS)
            node.wait_for_pod("agent")
            client = kubectl.start(
                "exec", "sleeper", "--", "sh", "-c", "while sleep 0.1; do echo $((6 * 7)); done"
            )
            client.stdout.readline()
            [session] = json.loads(cli.output("list", "--json"))
            assert (session["node"], session["pod"]) == (node.name, "sleeper")

            lost = {
                "metadata": metadata | {"name": "lost"},
                "spec": spec | {"nodeName": "lost-node"},
            }
            api("POST", node.pods, lost)
            try:
                done = cli.run("list")
                assert (done.returncode, session["id"].encode() in done.stdout) == (1, True)
                assert b"the node lost-node has not answered" in done.stderr
            finally:
                api("DELETE", f"{node.pods}/lost", {"gracePeriodSeconds": 0})

            watcher = cli.start("watch", session["id"])
            assert watcher.stdout.readline() == b"42\n"
            cli.output("kill", session["id"])
            assert (client.wait(30), watcher.wait(30)) == (1, 0)
            acts = [line for line in json_lines(log) if line.get("session") == session["id"]]
            assert [line["user"] for line in acts] == ["admin", "admin"]
            found = wait_until(
                lambda: json.loads(cli.output("search", "--json", "--pod=sleeper", "--text=42"))
            )
            assert [line["id"] for line in found] == [session["id"]]
            assert set(cli.output("replay", session["id"]).split()) == {"42"}
            assert "found no session" in cli.error("kill", session["id"])
