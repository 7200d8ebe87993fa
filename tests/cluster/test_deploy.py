"""The roles are shown to be enough in test_certificates.py and test_reviews.py."""

import re
import shlex

import pytest

from streamsrv.cli.serve import command
from tests.support.kubectl import Kubectl
from tests.support.tools import LAB
from .support import DEPLOY, deployed


@pytest.mark.lab
def test_the_manifests_pass_a_server_side_dry_run():
    flags = "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--output=name"
    folders = f"--filename={DEPLOY}", f"--filename={DEPLOY}/node"
    made = Kubectl(LAB / "admin.kubeconfig").output("apply", *folders, *flags).split()
    assert "daemonset.apps/streamsrv" in made and len(made) == 10


def test_the_roles_hold_only_the_calls_that_are_made():
    def granted(path):
        [role] = deployed(path, "ClusterRole")
        return {
            f"{v} {r}" for rule in role["rules"] for v in rule["verbs"] for r in rule["resources"]
        }

    assert granted("rbac.yaml") == {"create tokenreviews", "create subjectaccessreviews"}
    assert granted("node/rbac.yaml") == {
        "create certificatesigningrequests",
        "watch certificatesigningrequests",
        "create certificatesigningrequests/nodeclient",
    }


def test_the_daemonset_has_real_flags_and_the_account_with_the_role():
    pod = deployed("daemonset.yaml", "DaemonSet")[0]["spec"]["template"]["spec"]
    verb, *flags = pod["containers"][0]["args"]
    assert (verb, command.make_context(verb, flags).params["runtime"]) == ("serve", "cri")
    [binding] = deployed("rbac.yaml", "ClusterRoleBinding")
    assert [subject["name"] for subject in binding["subjects"]] == [pod["serviceAccountName"]]
    assert binding["roleRef"]["name"] == deployed("rbac.yaml", "ClusterRole")[0]["metadata"]["name"]


def test_the_kubelet_is_pointed_where_the_service_listens():
    unit = (DEPLOY / "kubelet/streamsrv.service").read_text().replace("\\\n", "")
    _, verb, *flags = shlex.split(re.search("ExecStart=(.*)", unit)[1])
    [kubelet] = deployed("kubelet/50-streamsrv.conf", "KubeletConfiguration")
    listening = command.make_context(verb, flags).params["cri_listen"]
    assert kubelet["containerRuntimeEndpoint"] == listening
