"""A kubeconfig gets our client in as the same user as kubectl, on a real API server."""

import base64
import json
import textwrap
from functools import partial

import pytest
import trio
import yaml

from streamsrv.wire.kubeconfig.loading import load_kubeconfig
from streamsrv.wire.remote.http import send_request
from tests.support.kubectl import Kubectl
from tests.support.node import api
from tests.support.tools import LAB
from .gateway import listen, splice

pytestmark = pytest.mark.lab

REVIEW = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
BODY = json.dumps({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}).encode()
ADMIN = {"client-certificate": f"{LAB}/admin.crt", "client-key": f"{LAB}/admin.key"}
PLUGIN = {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "./plugin"}
OIDC = {"id-token": "TOKEN", "client-id": "a", "idp-issuer-url": "https://127.0.0.1:1"}
USERS = {
    "password beside a certificate": ADMIN | {"username": "admin", "password": "left over"},
    "empty fields": ADMIN | {"token": "", "exec": None, "as-groups": None, "as-user-extra": {}},
    "unknown field": ADMIN | {"colour": "red"},
    "plugin beside a certificate": ADMIN | {"exec": PLUGIN | {"command": "false"}},
    "plugin's variable with no value": {"exec": PLUGIN | {"env": [{"name": "A"}], "args": None}},
    "plugin's variable that is null": {"exec": PLUGIN | {"env": [{"name": "A", "value": None}]}},
    "token file": {"tokenFile": "token", "token": "stale"},
    "token beside a missing file": {"tokenFile": "absent", "token": "TOKEN"},
    "oidc": {"auth-provider": {"name": "oidc", "config": OIDC}},
    "impersonation": ADMIN
    | {
        "as": "ann",
        "as-uid": "7",
        "as-groups": ["a", "b"],
        "as-user-extra": {"x.io/y": ["1", "2"]},
    },
}


@pytest.fixture
def config():
    return yaml.safe_load((LAB / "admin.kubeconfig").read_text())


async def check_same_user(config, folder, tail=""):
    account = "/api/v1/namespaces/default/serviceaccounts/default"
    token = api("POST", f"{account}/token", {"spec": {}})["status"]["token"]
    (folder / "token").write_text(f"{token}\n")
    credential = {"apiVersion": PLUGIN["apiVersion"], "kind": "ExecCredential"}
    printed = json.dumps(credential | {"status": {"token": token, "clientKeyData": None}})
    (folder / "plugin").write_text(f"#!/bin/sh\ntest -z \"$A\" && echo '{printed}'")
    (folder / "plugin").chmod(0o755)
    (path := folder / "config").write_text(yaml.safe_dump(config).replace("TOKEN", token) + tail)
    ask = partial(Kubectl(path).output, "auth", "whoami", "-ojson")
    theirs = json.loads(await trio.to_thread.run_sync(ask))
    endpoint = load_kubeconfig(path).endpoint()
    async with await endpoint.connect() as link:
        headers = [("Content-Type", "application/json")]
        response = await send_request(link, endpoint, "POST", REVIEW, headers, BODY)
        assert json.loads(await response.read(65536))["status"] == theirs["status"]


@pytest.mark.parametrize("shape", USERS)
async def test_users(config, tmp_path, shape):
    config["users"][0]["user"] = USERS[shape]
    await check_same_user(config, tmp_path)


async def test_an_untidy_file(config, tmp_path):
    cluster = config["clusters"][0]["cluster"]
    ca = base64.b64encode((LAB / "ca.crt").read_bytes()).decode()
    config["clusters"][0]["cluster"] = {
        "server": cluster["server"] + "/",
        "certificate-authority-data": "\n".join(textwrap.wrap(ca, 60)),
    }
    config["users"].append({"name": "other", "user": None})
    config["contexts"].append({"name": "broken", "context": {"cluster": "gone"}})
    await check_same_user(config | {"preferences": None}, tmp_path, "---\nkind: Config\n")


async def test_a_socks_proxy(config, tmp_path, nursery):
    async def proxy(stream):
        assert 2 in (await stream.receive_some())[2:]
        await stream.send_all(b"\x05\x02")
        logins.append(await stream.receive_some())
        await stream.send_all(b"\x01\x00")
        port = int.from_bytes((await stream.receive_some())[-2:])
        await stream.send_all(b"\x05\x00\x00\x01" + bytes(6))
        async with await trio.open_tcp_stream("127.0.0.1", port) as onward:
            await splice(stream, onward)

    logins = []
    url = f"socks5://me:p%40ss@127.0.0.1:{await listen(nursery, proxy)}"
    config["clusters"][0]["cluster"]["proxy-url"] = url
    await check_same_user(config, tmp_path)
    assert logins == [b"\x01\x02me\x04p@ss"] * 2
