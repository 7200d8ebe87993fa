"""The one-time URLs with which `--cri-listen` answers Exec, Attach and PortForward."""

import base64
import json
from urllib.parse import urlsplit

import grpc
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect as websocket

from streamsrv import Refused
from streamsrv.server.request import Request, StreamingCall
from streamsrv.server.runtime.cri import api_pb2 as api
from streamsrv.server.service.issuer import ServerIssuer


@pytest.fixture
def url_of(serve, tmp_path):
    serve(
        "--runtime=cri", f"--cri-listen=unix://{tmp_path}/s.sock", f"--audit-log={tmp_path}/audit"
    )
    with grpc.insecure_channel(f"unix:{tmp_path}/s.sock") as channel:

        def call(method, request):
            rpc = channel.unary_unary(f"/runtime.v1.RuntimeService/{method}")
            return api.UrlResponse.FromString(rpc(request.SerializeToString(), timeout=30)).url

        yield call


@pytest.fixture
def sleeper(admin):
    field = "-ojsonpath={.status.containerStatuses[0].containerID}"
    return admin.output("get", "pod", "sleeper", field).partition("://")[2]


def session(url):
    address = url.replace("http://", "ws://")
    with websocket(address, subprotocols=["v4.channel.k8s.io"], proxy=None) as connection:
        return b"".join(message[1:] for message in connection if message[0] == 1)


@pytest.mark.lab
def test_a_url_serves_its_own_command_once(url_of, sleeper, tmp_path):
    request = api.ExecRequest(container_id=sleeper[:12], cmd=["echo", "hi"], stdout=True)
    url = urlsplit(url_of("Exec", request))
    assert url.hostname == "127.0.0.1"
    assert len(base64.urlsafe_b64decode(url.path.removeprefix("/exec/"))) >= 16
    assert session(f"{url.geturl()}?command=id") == b"hi\n"
    spoilt = url_of("Exec", request)
    for refused in url.geturl(), spoilt.replace("/exec/", "/attach/"), spoilt:
        with pytest.raises(InvalidStatus, match="404"):
            session(refused)
    first = json.loads((tmp_path / "audit").read_text().splitlines()[0])
    assert (first["user"], first["pod"], first["command"]) == ("cri-socket", "sleeper", request.cmd)


@pytest.mark.lab
def test_refusals(url_of, sleeper):
    def refusal(method, request):
        with pytest.raises(grpc.RpcError) as raised:
            url_of(method, request)
        return raised.value.code().name

    good = {"container_id": sleeper, "cmd": ["true"], "stdout": True}
    for bad in {"container_id": ""}, {"cmd": []}, {"stdout": False}, {"tty": True, "stderr": True}:
        assert refusal("Exec", api.ExecRequest(**good | bad)) == "INVALID_ARGUMENT"
    too_long = api.ExecRequest(**good | {"cmd": ["x" * 100_000] * 21})
    with pytest.raises(grpc.RpcError, match="argument list too long"):
        url_of("Exec", too_long)
    assert refusal("Attach", api.AttachRequest(container_id="unknown", stdout=True)) == "NOT_FOUND"
    assert refusal("PortForward", api.PortForwardRequest(pod_sandbox_id="unknown")) == "NOT_FOUND"
    assert len({url_of("Exec", api.ExecRequest(**good)) for _ in range(1000)}) == 1000
    assert refusal("Exec", api.ExecRequest(**good)) == "RESOURCE_EXHAUSTED"


async def test_a_token_lasts_a_minute_and_then_frees_its_place(mock_clock):
    issuer, pending = ServerIssuer(), StreamingCall(Request(verb="exec"), "id")
    first, second, *_ = [issuer.urls.issue(pending) for _ in range(1000)]
    mock_clock.jump(59)
    assert await issuer.redeem_url(["exec", first]) == pending
    mock_clock.jump(2)
    with pytest.raises(Refused) as refused:
        await issuer.redeem_url(["exec", second])
    assert refused.value.status == 404
    assert len({issuer.urls.issue(pending) for _ in range(1000)}) == 1000


async def test_long_commands_are_bounded_and_keep_no_short_one_out():
    tokens = ServerIssuer().urls
    long = StreamingCall(Request(verb="exec", command=["x" * 10**6]), "id")
    issued = [tokens.issue(long) for _ in range(67)]
    with pytest.raises(Refused, match="too many long commands"):
        tokens.issue(long)
    assert tokens.issue(StreamingCall(Request(verb="exec", command=["ls"]), "id"))
    tokens.redeem(issued[0])
    assert tokens.issue(long)
