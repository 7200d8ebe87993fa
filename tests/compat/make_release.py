"""Make a release's fixtures: python -m tests.compat.make_release CHECKOUT

They are written to `releases/COMMIT`, and the tests find them there. The release runs with this
environment's libraries.
"""

import io
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support.server import ServerProcess
from tests.support.waiting import wait_until

from . import cases, snapshot
from .apiserver import ApiServer
from .release import RELEASES, output_of, python_with

LIST_CLIENT_FILES = """
import pkgutil, sys, streamsrv.cli, streamsrv.client
import streamsrv.transport.http2  # the client imports it only when it is used
for name in "exec", "attach", "cp", "logs", "port-forward":
    streamsrv.cli.main.get_command(None, name)
for module in pkgutil.walk_packages(streamsrv.client.__path__, "streamsrv.client."):
    __import__(module.name)
print(*(m.__file__ for name, m in sys.modules.items() if name.startswith("streamsrv")), sep="\\n")
"""


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def archive_client(checkout, python, path):
    """The modules that the client loads, and their data. The same files give the same bytes."""
    files = set(map(Path, output_of(*python, "-c", LIST_CLIENT_FILES).splitlines()))
    files |= {data for file in files for data in file.parent.glob("*.bin")}
    with tarfile.open(path, "w:xz") as archive:
        for file in sorted(files | {checkout / "streamsrv/__main__.py"}):
            member = tarfile.TarInfo(str(file.relative_to(checkout)))
            member.size = len(content := file.read_bytes())
            archive.addfile(member, io.BytesIO(content))


def record_cases(program, client, work, out):
    with cases.AuditedServer(work / "server", client, program=program) as server:
        write_json(out / "metrics.json", cases.metric_names(server))
        shutil.copyfile(cases.record(server), out / "session.cast")
        cases.exec_cannot_start(server)
        cases.request(server, "spdy", f"{cases.PODS}/gone/attach")
        shutil.copyfile(server.audit_log, out / "audit.jsonl")
        cases.wait_for_pods(server)
        write_json(out / "cases.json", {name: cases.observe(name, server) for name in cases.CASES})


def record_state(program, work):
    """The state folders of a server that was killed and of a node, and a user's credentials."""
    root, log = work / "files", f"{cases.PODS}/sleeper/log"
    flags = [f"--pods={RELEASES.parent}/state_pods.yaml", "--log-max-size=1024"]
    with ServerProcess(root / "server", *flags, program=program, cwd=work) as server:
        wait_until(lambda: list(server.state.glob("logs/**/0.log.*")))
        (work / "go").touch()
        wait_until(lambda: b"last" in server.request(log).body)
        where = f"--state-dir={server.state}", f"--out={root}/alice"
        output_of(*program, "certs", "alice", "--group=ops", *where)
        (pid,) = server.children
        server.process.kill()
        server.process.wait()
        os.kill(pid, 9)
    (note,) = (server.state / "running").iterdir()
    assert note.name.startswith(f"{pid}_") and note.name.count("_") == 2
    note.rename(note.with_name("{pid}_{start_time}_{boot_id}"))

    with (
        ApiServer(root / "cluster") as api,
        ServerProcess(root / "node", *api.node_flags(work), program=program) as node,
    ):
        serving = node.state / "node/serving.pem"
        wait_until(lambda: api.signed[1:] and api.signed[1] in serving.read_bytes())
        wait_until(lambda: node.request(f"{cases.PODS}/assigned/log").body.strip().isdigit())
    return {name: file for name, file in snapshot.take(root).items() if "server.log" not in name}


def main(checkout):
    os.umask(0o022)
    out = RELEASES / output_of("git", "-C", checkout, "rev-parse", "--short=7", "HEAD").strip()
    shutil.rmtree(out, ignore_errors=True)
    shutil.copytree(checkout / "examples", out / "examples", ignore=lambda *_: ["__pycache__"])
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        checkout = shutil.copytree(checkout / "streamsrv", work / "code/streamsrv").parent
        python = python_with(checkout)
        program = [*python, "-m", "streamsrv"]
        (out / "interface.json").write_text(output_of(*python, RELEASES.parent / "interface.py"))
        archive_client(checkout, python, out / "client.tar.xz")
        write_json(out / "state.json", record_state(program, work))
        record_cases(program, python, work, out)
    print(out)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
