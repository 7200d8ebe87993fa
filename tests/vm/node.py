"""The virtual node as its operator sees it: systemd, the journal and the manual's steps."""

import re
import ssl
import subprocess
import textwrap
import time
import urllib.request
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
STATE = Path("/var/lib/streamsrv")
TIMEOUT = 300
IS_VM = not Path("/run/systemd/container").exists()  # or else it runs in namespaces


def sh(script):
    argv = ["bash", "-e", "-o", "pipefail", "-c", script]
    done = subprocess.run(argv, cwd=CHECKOUT, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
    return done.stdout.strip()


def wait_until(condition):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(3 if IS_VM else 0.5)
    return value


def steps(heading):
    """Return the shell blocks under a heading of docs/install.md."""
    page = (CHECKOUT / "docs/install.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [textwrap.dedent(block) for block in re.findall(r"```sh\n(.*?) *```", section, re.S)]


def show(name, unit="streamsrv"):
    """Return a property of a systemd unit."""
    return sh(f"systemctl show --value --property {name} {unit}")


def main_pid(unit="streamsrv"):
    return int(show("MainPID", unit))


def journal(unit="streamsrv"):
    """Return what a unit, and systemd about it, have logged since boot."""
    return sh(f"journalctl --boot --unit {unit} --output cat")


def is_running(pid):
    try:
        return "(zombie)" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def unit_of(pid):
    return re.findall(r"[^/]+\.service", Path(f"/proc/{pid}/cgroup").read_text())[-1]


def metric(name, label=""):
    """Return the sum of a metric of streamsrv, over the samples that have `label`."""
    context = ssl.create_default_context(cafile=STATE / "ca.crt")
    context.load_cert_chain(STATE / "client.crt", STATE / "client.key")
    url = "https://127.0.0.1:10350/metrics"
    with urllib.request.urlopen(url, context=context, timeout=TIMEOUT) as response:
        text = response.read().decode()
    assert f"# TYPE {name} " in text
    samples = re.findall(rf"^{name}({{.*}})? (.*)", text, re.M)
    return sum(float(value) for labels, value in samples if label in labels)


def containers():
    """Return the ID and pid of each running container of the tenants, sandboxes included."""
    tenants = sh(
        """ctr -n k8s.io containers list -q 'labels."io.kubernetes.pod.namespace"==default'"""
    )
    rows = map(str.split, sh("ctr --namespace k8s.io tasks list").splitlines())
    return {(name, pid) for name, pid, status in rows if status == "RUNNING" and name in tenants}


def files():
    """All that an installation could have changed, with each file's mode and content."""
    places = (
        "/etc /opt /usr/local/bin /var/lib/kubelet/config.yaml /var/lib/kubelet/kubeadm-flags.env"
    )
    listing = sh(f"find {places} -printf '%p %y %m %l\\n'")
    hashes = sh(f"find {places} -type f -size -1024k -exec cksum {{}} +")
    return {*listing.splitlines(), *hashes.splitlines()}


def fails(script):
    """Return what a script that must fail has written."""
    done = subprocess.run(["bash", "-ec", script], cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode, f"{script}\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr


def succeeds(script):
    return not subprocess.run(["bash", "-ec", script], capture_output=True).returncode
