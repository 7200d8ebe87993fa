import subprocess
from contextlib import contextmanager

import grpc

from streamsrv.server.runtime.cri import api_pb2 as api
from .tools import LAB, ROOT, RUNTIME_ENDPOINT


def lab(action, argument):
    subprocess.run([ROOT / "tests/lab/lab", action, LAB, argument], check=True)


@contextmanager
def stopped(part):
    """Only for a test that is marked `disruptive`."""
    try:
        lab("stop", part)
        yield
    finally:
        lab("start", part)


def remove_sandboxes(pod):
    """Have containerd forget a pod that has been deleted."""
    with grpc.insecure_channel(
        RUNTIME_ENDPOINT, [("grpc.default_authority", "localhost")]
    ) as channel:

        def call(method, request):
            rpc = channel.unary_unary(f"/runtime.v1.RuntimeService/{method}")
            return rpc(request.SerializeToString(), timeout=60)

        listed = api.ListPodSandboxResponse.FromString(call("ListPodSandbox", api.Empty()))
        for sandbox in listed.items:
            if sandbox.metadata.name == pod:
                call("RemovePodSandbox", api.StatusRequest(id=sandbox.id))
