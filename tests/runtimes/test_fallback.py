"""The kubelet's streaming calls, while the worker is replaced or cannot serve them."""

import os
import resource
import signal
from urllib.parse import urlsplit

import grpc
import pytest

from streamsrv.server.runtime.cri import api_pb2 as api
from tests.server.observing import json_lines
from tests.support.waiting import wait_until
from .test_proxy import Upstream, flags
from .test_tokens import session, sleeper  # noqa: F401


@pytest.fixture
def relay(serve, sleeper, tmp_path):  # noqa: F811
    """Start a server. Its `exec_url()` asks for a URL as the kubelet would."""

    def start(*flags):
        server = serve("--runtime=cri", f"--cri-listen=unix://{tmp_path}/s.sock", *flags)
        server.exec_url = exec_url
        return server

    def exec_url(more=b""):
        request = api.ExecRequest(container_id=sleeper, cmd=["echo", "hi"], stdout=True)
        with grpc.insecure_channel(f"unix:{tmp_path}/s.sock", options) as channel:
            rpc = channel.unary_unary("/runtime.v1.RuntimeService/Exec")
            answer = rpc(request.SerializeToString() + more, timeout=60)
            return api.UrlResponse.FromString(answer).url

    options = [("grpc.default_authority", "localhost")]
    return start


def is_ours(url):
    return len(urlsplit(url).path) == len("/exec/") + 32  # containerd's tokens are shorter


def stop(worker):
    os.kill(worker, signal.SIGSTOP)


def take_descriptors(worker):
    resource.prlimit(worker, resource.RLIMIT_NOFILE, (20, 20))


@pytest.mark.lab
@pytest.mark.parametrize("disable", [stop, take_descriptors])
@pytest.mark.parametrize("flags", [[], ["--record-dir={}/casts", "--cri-fallback=allow"]])
@pytest.mark.sampled
def test_the_runtime_serves_what_no_worker_can(relay, tmp_path, disable, flags):
    server = relay(*(flag.format(tmp_path) for flag in flags))
    disable(worker := server.worker)
    assert not is_ours(url := server.exec_url())
    assert session(url) == b"hi\n"
    server.wait_for_log("goes to the runtime's own server")
    os.kill(worker, signal.SIGKILL)
    assert server.metric('streamsrv_cri_fallbacks_total{method="Exec"}') == 1
    wait_until(lambda: is_ours(server.exec_url()))


@pytest.mark.lab
@pytest.mark.parametrize(
    ("flag", "disable"),
    [
        ("--audit-log={}/audit", stop),
        ("--record-dir={}/casts", take_descriptors),
        ("--cri-fallback=refuse", take_descriptors),
    ],
)
@pytest.mark.sampled
def test_no_session_escapes_an_operator_who_watches(relay, tmp_path, flag, disable):
    server = relay(flag.format(tmp_path))
    disable(worker := server.worker)
    with pytest.raises(grpc.RpcError, match="--cri-fallback") as refused:
        server.exec_url()
    assert refused.value.code() == grpc.StatusCode.UNAVAILABLE
    os.kill(worker, signal.SIGKILL)
    assert server.metric("streamsrv_cri_fallbacks_total") == 0
    if "audit" in flag:
        (line,) = json_lines(tmp_path / "audit")
        assert (line["outcome"], line["command"]) == ("refused", ["echo", "hi"])


@pytest.mark.lab
@pytest.mark.parametrize("policy", ["allow", "refuse"])
def test_a_field_that_we_do_not_know_is_never_dropped(relay, policy):
    server, field_7 = relay(f"--cri-fallback={policy}"), b"\x3a\x03A=b"
    if policy == "allow":
        assert not is_ours(server.exec_url(field_7))
    else:
        with pytest.raises(grpc.RpcError, match="field 7, which this streamsrv does not know"):
            server.exec_url(field_7)
    assert is_ours(server.exec_url())


@pytest.mark.lab
def test_a_url_outlives_the_worker_that_checked_it(relay):
    server = relay("--cri-fallback=refuse")
    before_reload, before_crash = server.exec_url(), server.exec_url()
    assert server.reload()
    wait_until(lambda: len(server.workers) == 1)
    assert session(before_reload) == b"hi\n"
    os.kill(server.worker, signal.SIGKILL)
    assert session(before_crash) == b"hi\n"


def test_other_calls_need_no_worker_and_are_counted(serve, tmp_path):
    class Runtime(Upstream):
        Version = StreamContainers = RestorePod = Upstream.echo
        StopContainer = Upstream.fail

    def call(name):
        return list(channel.stream_stream(f"/future.v9.Service/{name}")(iter([b"a"]), timeout=60))

    server = serve(*flags(tmp_path))
    stop(server.worker)
    with Runtime(tmp_path / "up.sock"), grpc.insecure_channel(f"unix:{tmp_path}/s.sock") as channel:
        assert call("Version") == call("Version") == call("echo") == [b"a"]
        assert call("StreamContainers") == call("RestorePod") == [b"a"]
        with pytest.raises(grpc.RpcError):
            call("StopContainer")
    os.kill(server.worker, signal.SIGCONT)
    expected = {
        'calls_total{method="Version"}': 2,
        'calls_total{method="other"}': 1,
        'calls_total{method="StreamContainers"}': 1,
        'calls_total{method="RestorePod"}': 1,
        'call_seconds_count{method="StopContainer"}': 1,
        'errors_total{code="FailedPrecondition",method="StopContainer"}': 1,
        "errors_total": 1,
    }
    assert {name: server.metric(f"streamsrv_cri_{name}") for name in expected} == expected
