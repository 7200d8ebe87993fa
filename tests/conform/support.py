import json
import subprocess

from tests.support.tools import STREAMSRV

SCRATCH = {"streamsrv-conform": "scratch"}


def conform(kubeconfig, *flags):
    argv = [*STREAMSRV, "conform", f"--kubeconfig={kubeconfig}", *flags]
    return subprocess.run(argv, capture_output=True, text=True, timeout=300)


def outcomes(kubeconfig, *flags):
    """Run the suite, and return its JSON report as {"pass" | "fail" | "skip": {name: detail}}."""
    done = conform(kubeconfig, "--json", *flags)
    assert done.stdout, done.stderr
    found = {"pass": {}, "fail": {}, "skip": {}}
    for check in json.loads(done.stdout)["checks"]:
        assert set(check) == {"name", "level", "outcome", "detail"}
        found[check["outcome"]][check["name"]] = check["detail"]
    assert done.returncode == bool(found["fail"])
    assert "warning" not in done.stderr
    return found
