import json
import subprocess

from streamsrv.conform.check import OVER_A_MINUTE
from streamsrv.conform.checks import CHECKS
from tests.support.tools import STREAMSRV

SCRATCH = {"streamsrv-conform": "scratch"}


def run(command, *flags, **options):
    argv = [*STREAMSRV, command, *flags]
    return subprocess.run(argv, capture_output=True, text=True, timeout=400, **options)


def conform(kubeconfig, *flags):
    return run("conform", f"--kubeconfig={kubeconfig}", *flags)


def outcomes(kubeconfig, *flags):
    return by_outcome(conform(kubeconfig, "--json", *flags))


def by_outcome(done):
    """A run's JSON report, as {"pass" | "fail" | "skip": {name: detail}}."""
    assert done.stdout, done.stderr
    found = {"pass": {}, "fail": {}, "skip": {}}
    for check in json.loads(done.stdout)["checks"]:
        assert set(check) == {"name", "level", "outcome", "detail"}
        found[check["outcome"]][check["name"]] = check["detail"]
    assert done.returncode == bool(found["fail"])
    assert "warning" not in done.stderr
    return found


def family(name):
    return name.partition(".")[0]


def names(*families):
    return {check.name for check in CHECKS if family(check.name) in families}


def only(level):
    """The flags that choose a level's checks, but for those that wait a minute."""
    quick = [check for check in CHECKS if check.waits < OVER_A_MINUTE]
    return [f"--only={check.name}" for check in quick if check.level == level]
