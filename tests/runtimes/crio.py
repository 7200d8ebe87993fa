"""A stand-in for CRI-O, in front of a real container under a real conmon.

`crio-answers.json` is what CRI-O 1.35.6 answered for one pod of a second RuntimeClass, and the
arguments that it gave conmon. It has the fields of our `api.proto`, with `info` decoded. Of each
OCI spec, the mounts, the root and all of `linux` but the namespaces are left out.
"""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import grpc
from google.protobuf.json_format import ParseDict

from streamsrv.server.runtime.cri import api_pb2 as api
from tests.support.oci import make_bundle
from tests.support.waiting import wait_until
from .fake_cri import FakeCri

POD = "second"
_RECORDED = Path(__file__).with_name("crio-answers.json").read_text()
_RECORDED_ID = json.loads(_RECORDED)["ContainerStatus"]["status"]["id"]
_KINDS = {
    "Version": api.VersionResponse,
    "ListPodSandbox": api.ListPodSandboxResponse,
    "PodSandboxStatus": api.PodSandboxStatusResponse,
    "ListContainers": api.ListContainersResponse,
    "ContainerStatus": api.ContainerStatusResponse,
}


@contextmanager
def _under_conmon(arguments, program, bundle, env):
    """Yield the container's pid. Only the paths differ from what CRI-O gave."""
    root = bundle.parent / "root"
    paths = {"-b": bundle, "-r": program, "--runtime-arg": f"--root={root}", "-l": bundle / "log"}
    paths |= {"-p": bundle / "pid", "-P": bundle / "conmon-pid"}
    paths |= dict.fromkeys(["--exit-dir", "--persist-dir"], bundle) | {"--socket-dir-path": "/run"}
    words = [paths.get(flag, word) for flag, word in zip(["", *arguments], arguments, strict=False)]
    runtime = [program, f"--root={root}"]
    subprocess.run(["conmon", *words], env=os.environ | env, cwd=bundle, check=True)
    try:
        pid = int(wait_until(lambda: (bundle / "pid").exists() and (bundle / "pid").read_text()))
        wait_until(lambda: not subprocess.run([*runtime, "start", bundle.name]).returncode)
        yield pid
    finally:
        subprocess.run([*runtime, "delete", "--force", bundle.name])


@contextmanager
def fake_crio(folder, program, change=None, env=None, url=None):
    """Yield its endpoint. `change` may alter the answers, and `url` is that of each stream."""
    bundle = make_bundle(folder, {})
    answers = json.loads(_RECORDED.replace(_RECORDED_ID, bundle.name))

    def answer(method, request, context):
        if url and method in ("Exec", "Attach"):
            return api.UrlResponse(url=url)
        if method not in _KINDS:
            context.abort(grpc.StatusCode.INTERNAL, "the test has no streaming server")
        fields = answers[method]
        if "info" in fields:
            fields = fields | {"info": {"info": json.dumps(fields["info"]["info"])}}
        return ParseDict(fields, _KINDS[method]())

    with _under_conmon(answers["conmon"], program, bundle, env or {}) as pid:
        answers["ContainerStatus"]["info"]["info"]["pid"] = pid
        if change:
            change(answers)
        with FakeCri(folder / "crio.sock", answer) as cri:
            yield cri.endpoint
