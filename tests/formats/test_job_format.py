"""Jobs that were stored in format 1 open whole. Never change what this test writes."""

import json

from tests.support.kubectl import Kubectl
from tests.support.server import PODS

RECORD = {
    "id": "0b0c8a5e-7f39-4d0e-9c53-0d6f5a1f7c11",
    "name": "old",
    "scope": {
        "namespace": "default",
        "pod": "sleeper",
        "pod_uid": "5ac9d09d-cbe3-550a-97ae-8d3d9dd0be1d",
        "container": "main",
    },
    "user": "ci",
    "started_by": "5f1f0a0e-2f0b-4a57-8d53-3c1a4f3b9e22",
    "command": ["migrate"],
    "command_digest": "7ebb53c1c877f87b553b96d49dea280b69b49701ae464a9da2eff7cfd6bb61cc",
    "stdin": False,
    "tty": False,
    "overflow": "block",
    "lease": 0,
    "started": "2026-01-02T03:04:05Z",
}
ENDING = {"state": "exited", "exit_code": 3, "finished": "2026-01-02T03:04:06Z", "stdout_bytes": 6}


def test_a_stored_job_is_replayed_and_not_run_again(serve, tmp_path):
    (folder := tmp_path / "state/jobs" / RECORD["id"]).mkdir(parents=True)
    folder.with_name("format").write_text("1\n")
    (folder / "record").write_text(f"\n{json.dumps(RECORD)}\n\n{json.dumps(RECORD | ENDING)}\n")
    (folder / "stdout.0").write_text("one")
    (folder / "stdout.3").write_text("two")
    server = serve(f"--pods={PODS}", "--job-retention=876000h", folder=tmp_path)
    retry = "exec", "sleeper", "--", "streamsrv:run", "--job=old", "--", "migrate"
    done = Kubectl(server.kubeconfig).run(*retry)
    assert (done.returncode, done.stdout) == (3, b"onetwo")
