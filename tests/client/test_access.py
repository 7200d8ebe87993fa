"""Finding the server, and being let in."""

import json
import shutil
import sys

import pytest
import trio
import yaml

from streamsrv import Client, ConfigError, Refused, Unavailable
from streamsrv.wire.kubeconfig.loading import load_kubeconfig
from tests.support.tools import LAB
from .gateway import listen, read_head, splice

ECHO = ("sleeper", ["echo", "hi"])


async def test_a_chosen_transport_does_not_fall_back(gateway):
    gateway.refuse = lambda head: "Upgrade: SPDY" in head and 400
    done = await gateway.cli("exec", "--transport=spdy", "sleeper", "--", "true")
    assert (done.returncode, gateway.upgrades) == (1, ["SPDY/3.1"])


async def test_the_right_to_exec_is_enough(gateway):
    gateway.refuse = lambda head: "/exec?" not in head and 403
    assert (await gateway.cli("exec", "sleeper", "--", "echo", "hi")).stdout == b"hi\n"


async def test_tokens(gateway, tmp_path):
    gateway.refuse = lambda head: "Authorization: Bearer secret\r\n" not in head and 401
    (tmp_path / "token").write_text("secret\n")
    for user in ({"token": "secret"}, {"tokenFile": "token"}):
        assert (await Client(gateway.kubeconfig(**user)).run(*ECHO)).stdout == b"hi\n"
    with pytest.raises(Refused) as refusal:
        await Client(gateway.kubeconfig(token="wrong")).run(*ECHO)
    assert refusal.value.status == 401


def plugin(script, **fields):
    version = "client.authentication.k8s.io/v1"
    return {"apiVersion": version, "command": sys.executable, "args": ["-c", script]} | fields


async def test_a_plugin_runs_once_and_again_when_its_token_expires(gateway, tmp_path):
    script = """if True:
        import json, os
        with open(os.environ["RUNS"], "a+") as runs:
            print(os.environ["KUBERNETES_EXEC_INFO"], file=runs)
            runs.seek(0)
            print(json.dumps({"status": {"token": f"token{len(runs.readlines())}"}}))"""
    runs = tmp_path / "runs"
    user = plugin(script, env=[{"name": "RUNS", "value": str(runs)}], provideClusterInfo=True)
    client = Client(gateway.kubeconfig(exec=user))
    for valid in ("token1", "token1", "token2"):
        gateway.refuse = lambda head, valid=valid: f"Bearer {valid}" not in head and 401
        assert (await client.run(*ECHO)).stdout == b"hi\n"
    first, _ = map(json.loads, runs.read_text().splitlines())
    assert first["spec"]["cluster"]["server"] == f"https://127.0.0.1:{gateway.port}"


@pytest.mark.lab
async def test_a_plugin_with_a_certificate_on_a_real_cluster(tmp_path):
    certificate, key = ((LAB / f"admin.{kind}").read_text() for kind in ("crt", "key"))
    credential = {"status": {"clientCertificateData": certificate, "clientKeyData": key}}
    (tmp_path / "credential").write_text(json.dumps(credential))
    config = yaml.safe_load((LAB / "admin.kubeconfig").read_text())
    config["users"][0]["user"] = {"exec": {"command": "cat", "args": [f"{tmp_path}/credential"]}}
    (tmp_path / "config").write_text(yaml.safe_dump(config))
    assert (await Client(tmp_path / "config").run(*ECHO)).stdout == b"hi\n"


@pytest.mark.parametrize(
    ("cluster", "user", "why"),
    [
        ({}, {"exec": plugin("exit(3)")}, "exited with code 3"),
        ({}, {"exec": plugin("print('hi')")}, "printed no ExecCredential"),
        ({}, {"exec": {"command": "absent", "installHint": "Install it."}}, "Install it."),
        ({}, {"as-groups": ["some"]}, "need a user in `as`"),
        ({}, {"auth-provider": {"name": "gcp"}}, "auth-provider: only oidc"),
        ({}, {"exec": plugin("", env=[{"name": "A", "value": 1}])}, r"exec.env\[0\].value: Exp"),
        ({"server": None}, {}, "'server' is missing"),
        ({}, {"client-certificate": "absent.crt"}, "absent.crt"),
        ({"server": "https://127.0.0.1:port"}, {}, "port"),
        ({"proxy-url": "ftp://me:secret@127.0.0.1"}, {}, "proxy-url: 'ftp://127.0.0.1' is not"),
        ({"certificate-authority-data": "é"}, {}, "kubeconfig: certificate-authority-data: it is"),
        ({}, {"client-key-data": "a*b="}, "kubeconfig: client-key-data: it is not base64"),
        ({}, {"token": "sécret"}, "kubeconfig: token: it has"),
    ],
)
async def test_a_bad_kubeconfig_is_explained(gateway, cluster, user, why):
    with pytest.raises(ConfigError, match=why):
        await Client(gateway.kubeconfig(cluster, **user)).run(*ECHO)


async def test_the_servers_certificate_is_checked(gateway):
    wrong_name = {"tls-server-name": "other"}
    with pytest.raises(Unavailable, match="certificate verify failed"):
        await Client(gateway.kubeconfig(wrong_name)).run(*ECHO)
    unchecked = gateway.kubeconfig(wrong_name | {"insecure-skip-tls-verify": True})
    assert (await Client(unchecked).run(*ECHO)).stdout == b"hi\n"


async def test_a_proxy_is_used(gateway, nursery):
    async def proxy(stream):
        heads.append(await read_head(stream))
        await stream.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
        async with await trio.open_tcp_stream("127.0.0.1", gateway.port) as onward:
            await splice(stream, onward)

    heads = []
    url = f"http://me:pass@127.0.0.1:{await listen(nursery, proxy)}"
    assert (await Client(gateway.kubeconfig({"proxy-url": url})).run(*ECHO)).stdout == b"hi\n"
    assert heads[0].startswith(b"CONNECT 127.0.0.1:%d " % gateway.port)
    assert b"Basic bWU6cGFzcw==" in heads[0]


@pytest.mark.parametrize(
    ("host", "is_proxied"),
    [("k.example", True), ("k.corp.example", False), ("10.1.2.3", False), ("127.0.0.1", False)],
)
async def test_proxy_variables(gateway, monkeypatch, host, is_proxied):
    monkeypatch.setenv("HTTPS_PROXY", "127.0.0.1:3128")
    monkeypatch.setenv("NO_PROXY", ".corp.example, 10.0.0.0/8")
    endpoint = load_kubeconfig(gateway.kubeconfig({"server": host})).endpoint()
    assert endpoint.proxy == ("http://127.0.0.1:3128" if is_proxied else None)


def test_the_local_server_is_the_last_resort(server, tmp_path, monkeypatch):
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.delenv("STREAMSRV_STATE_DIR", raising=False)
    for name in ("HOME", "XDG_STATE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    with pytest.raises(ConfigError, match="start `streamsrv serve`"):
        load_kubeconfig()
    for folder, name in (("streamsrv", "kubeconfig"), (".kube", "config")):
        (tmp_path / folder).mkdir()
        path = shutil.copy(server.kubeconfig, tmp_path / folder / name)
        assert load_kubeconfig().cluster.source == path


def test_a_variable_names_the_state_folder_of_the_local_server(cli, server, tmp_path):
    del cli.env["KUBECONFIG"]
    cli.env |= {"HOME": str(tmp_path), "STREAMSRV_STATE_DIR": str(server.state)}
    assert cli.output("exec", "sleeper", "--", "echo", "in") == "in\n"


def test_kubeconfigs_are_merged_and_a_context_can_be_chosen(cli, server, tmp_path):
    context = {"cluster": "streamsrv", "user": "streamsrv-client", "namespace": "shop"}
    (tmp_path / "more").write_text(json.dumps({"contexts": [{"name": "s", "context": context}]}))
    cli.env["KUBECONFIG"] = f"{tmp_path}/absent:{tmp_path}/more:{server.kubeconfig}"
    assert cli.output("exec", "--context", "s", "pair", "--", "printenv", "WHO") == "second\n"


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"---\n# mine\n---\n{text}---\n".encode(),
        lambda text: json.dumps(yaml.safe_load(text), indent="\t").encode(),
    ],
)
async def test_a_kubeconfig_works_however_it_was_saved(server, tmp_path, save):
    (tmp_path / "config").write_bytes(save(server.kubeconfig.read_text()))
    assert (await Client(tmp_path / "config").run(*ECHO)).stdout == b"hi\n"
