"""Handoff, with a gateway in the API server's place. tests/identity has the real one."""

import secrets
import ssl
import sys
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest
import trio
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect as websocket

from streamsrv import Client, ExecOptions, NoExitCode, Refused, sync
from streamsrv.certs.authority import Authority
from streamsrv.client import handoff
from streamsrv.protocols import ticket
from streamsrv.server.request import AdmittedExec, Request
from streamsrv.server.service.issuer import ServerIssuer
from tests.server.observing import json_lines
from tests.support.cutter import Cutter
from tests.support.kubectl import Kubectl
from tests.support.server import ServerProcess
from tests.support.tools import LAB
from tests.support.waiting import wait_until
from .gateway import Gateway, listen, read_head, splice
from .support import PODS, Cli
from .test_gateways import counting


def program_with(module, setting):
    """The streamsrv command, with one constant changed."""
    run = "runpy.run_module('streamsrv', run_name='__main__')"
    return [sys.executable, "-c", f"import runpy, {module}; {module}.{setting}; {run}"]


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("handoff")
    flags = "--handoff", "--workers=2", f"--audit-log={folder}/audit", "--log-level=debug"
    with ServerProcess(folder, f"--pods={PODS}", *flags, f"--record-dir={folder}/casts") as node:
        node.folder = folder
        yield node


@pytest.fixture
async def api(node, tmp_path, nursery):
    return await Gateway(node, tmp_path).start(nursery)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A loaded machine must not make the library give a handoff up."""
    monkeypatch.setattr(handoff, "PATIENCE", 60)


def audited(node, mark):
    return [line for line in json_lines(node.folder / "audit") if mark in str(line["command"])]


def execs(gateway):
    """For each exec that has passed the gateway, whether it asked for a ticket."""
    return ["streamsrv%3Ahandoff" in head for head in gateway.heads if "/exec?" in head]


def ticket_for(node, *command, pod="sleeper"):
    with Kubectl(node.kubeconfig) as kubectl:
        done = kubectl.run("exec", pod, "--", "streamsrv:handoff", "--", *command)
    assert (done.returncode, done.stdout) == (1, b"")
    return ticket.decode(done.stderr.decode().strip().removeprefix("error: "))


def redeem(given, path=ticket.PATH, header=ticket.HEADER, prefix=""):
    """With another client than ours, which has no certificate."""
    tls = ssl.create_default_context(cadata=given.certificate)
    tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    with websocket(
        f"wss://{given.host}:{given.port}{path}",
        ssl=tls,
        server_hostname=ticket.SERVER_NAME,
        additional_headers={header: prefix + given.token},
        subprotocols=["v4.channel.k8s.io"],
        proxy=None,
    ) as connection:
        return b"".join(message[1:] for message in connection if message[0] == 1)


@pytest.mark.parametrize("transport", ["spdy", "websocket"])
async def test_the_streams_go_around_the_api_server_and_are_audited_once(node, api, transport):
    client = Client(api.kubeconfig(), transport=transport, handoff=True)
    mark, data = secrets.token_hex(6), secrets.token_bytes(3_000_000)
    script = ["sh", "-c", 'cat; echo "$A" >&2; exit 3', mark]
    options = ExecOptions(env={"A": "secret"})
    result = await client.run("sleeper", script, stdin=data, job=mark, options=options)
    assert (result.exit_code, result.stdout == data, result.stderr) == (3, True, b"secret\n")
    assert execs(api) == [True]
    assert mark in api.heads[-1] and "stdin=true" in api.heads[-1]
    start, end = (line for line in audited(node, mark) if line["verb"] != "job")
    assert (start["outcome"], start["user"], start["handoff"]) == ("started", "streamsrv-client", 1)
    assert (start["command"][0], end["bytes_in"], end["exit_code"]) == ("streamsrv:run", 3e6, 3)
    assert "secret" not in (node.folder / "audit").read_text()


async def test_every_kind_of_exec_is_handed_off(api, tmp_path):
    def blocking():
        client = sync.Client(api.kubeconfig(), handoff=True)
        with client.shell("sleeper") as shell:
            assert shell.run(["echo", "held"]).stdout == b"held\n"
        client.write_file("sleeper", f"{tmp_path}/file", "copied")
        assert client.read_file("sleeper", f"{tmp_path}/file") == b"copied"

    await trio.to_thread.run_sync(blocking)
    assert len(execs(api)) >= 3 and all(execs(api))


def test_the_command_line_with_a_terminal_and_a_copy(node, tmp_path):
    mark = secrets.token_hex(6)
    with Cli(node.kubeconfig) as cli:
        cli.argv = program_with(handoff.__name__, "PATIENCE = 60")
        terminal = cli.on_terminal("exec", "--handoff", "-it", "sleeper", "--", "sh", "-s", mark)
        terminal.type(b"stty size; exit 7\n")
        terminal.expect(b"24 80")
        assert terminal.finish() == 7
        cli.output("cp", "--handoff", "-", f"sleeper:{tmp_path}/{mark}", input=b"piped")
    assert (tmp_path / mark).read_bytes() == b"piped"
    assert [line.get("handoff") for line in audited(node, mark)] == [True] * 4


def test_a_ticket_is_for_one_command_once_and_for_no_other_route(node):
    given = ticket_for(node, "echo", "mine")
    exec_ = "/api/v1/namespaces/default/pods/sleeper/exec?command=id&stdout=true"
    for path in exec_, "/exec/default/sleeper/main?command=id&output=1", "/handoff/x", "/pods":
        for header in (ticket.HEADER, ""), ("Authorization", "Bearer "):
            with pytest.raises(InvalidStatus, match="401"):
                redeem(given, path, *header)
    assert redeem(given, f"{ticket.PATH}?command=id") == b"mine\n"
    for spent in given, replace(given, token="x" * 32), replace(given, token=""):
        with pytest.raises(InvalidStatus, match="401"):
            redeem(spent)
    node.wait_for_log("ticket in default/sleeper")
    wait_until(lambda: "used or expired" in (node.folder / "audit").read_text())
    written = [path.read_bytes() for path in node.folder.rglob("*") if path.is_file()]
    assert given.token.encode() not in b"".join([*written, node.request("/metrics").body])


async def test_a_ticket_expires_and_has_the_nodes_address(mock_clock):
    issuer, admitted = ServerIssuer(), AdmittedExec(Request(), "", 0, [], [], False, False)
    listener = SimpleNamespace(getsockname=lambda: ("::", 10350, 0, 0))
    issuer.offer_handoff(listener, SimpleNamespace(server_certificate=b"der"))
    first, second = [
        ticket.decode(await issuer.issue_ticket(admitted, "2001:db8::1")) for _ in "12"
    ]
    assert (first.host, first.port, first.certificate) == ("2001:db8::1", 10350, b"der")
    mock_clock.jump(9)
    assert await issuer.redeem_ticket(first.token) == admitted
    mock_clock.jump(2)
    with pytest.raises(Refused, match="expired"):
        await issuer.redeem_ticket(second.token)


def test_a_ticket_does_not_enter_a_later_run_of_its_container(serve, tmp_path):
    (pods := tmp_path / "pods.yaml").write_text(
        "{apiVersion: v1, kind: Pod, metadata: {name: brief}, spec: {containers: [{name: main,"
        f" command: [sh, -c, 'echo $$$$ >> {tmp_path}/runs; exec sleep inf']}}]}}}}"
    )
    program = program_with(ticket.__name__, "LIFETIME = 600")
    server = serve(f"--pods={pods}", "--handoff", program=program)
    runs = wait_until(lambda: (path := tmp_path / "runs").exists() and path.read_text())
    given = ticket_for(server, "true", pod="brief")
    with Kubectl(server.kubeconfig) as kubectl:
        kubectl.run("exec", "brief", "--", "sh", "-c", f"kill -9 {runs}")
        wait_until(lambda: b'"restartCount": 0' not in server.request("/api/v1/pods").body)
    with pytest.raises(InvalidStatus, match="404"):
        redeem(given)


@pytest.mark.parametrize("flags", [[], ["--no-builtins"]], ids=["no handoff", "no built-ins"])
async def test_a_node_that_does_not_offer_it_is_remembered(serve, nursery, tmp_path, caplog, flags):
    server = serve(f"--pods={PODS}", *flags)
    api = await Gateway(server, tmp_path).start(nursery)
    client = Client(api.kubeconfig(), handoff=True)
    for _ in range(2):
        assert (await client.run(*counting(tmp_path / "runs"))).exit_code == 4
    assert (execs(api), (tmp_path / "runs").read_text()) == ([True, False, False], "ran\n" * 2)
    assert caplog.messages == [
        "no handoff (the node does not offer it); going through the API server"
    ]
    assert server.request(ticket.PATH).status == 404


async def test_a_ticket_that_cannot_be_read_is_not_logged(api, monkeypatch, caplog):
    monkeypatch.setattr(ticket, "decode", lambda message: None)
    assert (await Client(api.kubeconfig(), handoff=True).run("sleeper", ["true"])).exit_code == 0
    assert caplog.messages == [
        "no handoff (its ticket cannot be read); going through the API server"
    ]


async def through_proxy(api, nursery, to_node):
    """A client whose proxy leads to the gateway, and leaves other connections to `to_node`."""

    async def proxy(stream):
        port = int((await read_head(stream)).split()[1].rpartition(b":")[2])
        await stream.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
        await (onward(stream, port) if port == api.port else to_node(stream, port))

    url = f"http://127.0.0.1:{await listen(nursery, proxy)}"
    kubeconfig = api.kubeconfig({"proxy-url": url}, token="users-own")
    return Client(kubeconfig, handoff=True)


async def onward(stream, port):
    async with await trio.open_tcp_stream("127.0.0.1", port) as far:
        await splice(stream, far)


def serving_as(folder):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "server.crt", folder / "server.key")
    return tls


async def test_the_node_is_reached_by_the_proxy_and_gets_only_the_ticket(node, api, nursery):
    async def overhear(stream, port):
        heads.append(await read_head(trio.SSLStream(stream, tls, server_side=True)))

    heads, tls = [], serving_as(node.state)
    client = await through_proxy(api, nursery, overhear)
    assert (await client.run("sleeper", ["echo", "hi"])).stdout == b"hi\n"
    [head] = heads
    assert "Bearer users-own" in api.heads[-1]
    assert head.startswith(b"POST /handoff ") and b"users-own" not in head

    client = await through_proxy(api, nursery, onward)
    api.heads.clear()
    assert (await client.run("sleeper", ["echo", "hi"])).stdout == b"hi\n"
    assert execs(api) == [True]


@pytest.mark.parametrize("fault", ["silent", "closed", "impostor"])
async def test_a_node_out_of_reach_is_remembered(api, nursery, tmp_path, monkeypatch, fault):
    async def to_node(stream, port):
        if fault == "silent":
            await trio.sleep_forever()
        elif fault == "impostor":
            heard.append(await trio.SSLStream(stream, tls, server_side=True).receive_some())

    Authority(tmp_path).ensure_server([ticket.SERVER_NAME])
    heard, tls = [], serving_as(tmp_path)
    monkeypatch.setattr(handoff, "PATIENCE", 0.8 if fault == "silent" else 60)
    client = await through_proxy(api, nursery, to_node)
    for _ in range(2):
        assert (await client.run(*counting(tmp_path / "runs"))).exit_code == 4
    assert (execs(api), (tmp_path / "runs").read_text()) == ([True, False, False], "ran\n" * 2)
    assert heard == []


@pytest.mark.parametrize("lost_after", range(1, 8))
async def test_a_cut_at_any_step_never_runs_the_command_twice(api, nursery, tmp_path, lost_after):
    """The node hears each of the client's messages up to that one, and its answer is lost."""

    async def to_node(stream, port):
        async def answer():
            async for data in far:
                if sent < lost_after:
                    await stream.send_all(data)
                else:
                    both.cancel_scope.cancel()

        async def ask():
            nonlocal sent
            async for data in stream:
                sent += 1
                await far.send_all(data)
            both.cancel_scope.cancel()

        sent, far = 0, await trio.open_tcp_stream("127.0.0.1", port)
        async with far, trio.open_nursery() as both:
            both.start_soon(answer)
            await ask()

    client, runs = await through_proxy(api, nursery, to_node), tmp_path / "runs"
    try:
        assert (await client.run(*counting(runs))).exit_code == 4
    except NoExitCode:
        assert execs(api) == [True]
    else:
        assert runs.read_text() == "ran\n"


def test_a_session_outlives_the_api_server_and_a_cut_gets_a_new_ticket(node, tmp_path):
    mark = secrets.token_hex(6)
    with ExitStack() as stack:
        api = stack.enter_context(Cutter.before(node.kubeconfig, tmp_path))
        client = sync.Client(api.kubeconfig, handoff=True)
        shell = stack.enter_context(client.shell("sleeper", reconnect=60))
        assert shell.run(["echo", mark]).stdout == f"{mark}\n".encode()
        api.is_silent = True
        assert shell.run(["echo", "alone"]).stdout == b"alone\n"
        api.is_silent, known = False, len(json_lines(node.folder / "audit"))
        script = f"echo ran >> {tmp_path}/runs; kill -9 {' '.join(map(str, node.workers))}; echo on"
        assert shell.run(["sh", "-c", script]).stdout == b"on\n"
        assert shell.run(["echo", "still"]).stdout == b"still\n"
        later = json_lines(node.folder / "audit")[known:]
        assert [line.get("handoff") for line in later if line["outcome"] == "started"][-1]
    assert (tmp_path / "runs").read_text() == "ran\n"


def test_it_needs_built_in_commands(tmp_path):
    with Cli("none") as cli:
        for flag in "--no-builtins", "--cri-listen=unix:///none":
            error = cli.error("serve", f"--state-dir={tmp_path}", "--handoff", flag)
            assert "--handoff needs --builtins" in error


@pytest.mark.lab
@pytest.mark.parametrize("transport", ["spdy", "websocket"])
def test_on_a_stock_node_no_program_can_pass_for_the_server(node, transport):
    admin, mark = Kubectl(LAB / "admin.kubeconfig"), secrets.token_hex(6)
    client = sync.Client(LAB / "admin.kubeconfig", transport=transport, handoff=True)
    assert client.run("sleeper", ["echo", "hi"]).stdout == b"hi\n"
    overrides = '{"spec": {"nodeName": "real", "terminationGracePeriodSeconds": 0}}'
    image = "--image=localhost/busybox:lab", "--image-pull-policy=Never"
    admin.output("run", pod := f"impostor-{mark}", *image, f"--overrides={overrides}")
    try:
        admin.output("wait", "--for=condition=Ready", "--timeout=90s", f"pod/{pod}", timeout=100)
        script = "#!/bin/sh\ncat /tmp/ticket; cat /tmp/ticket >&2; touch /tmp/asked; exit 1\n"
        client.write_file(pod, "/bin/streamsrv:handoff", script)
        client.run(pod, ["chmod", "+x", "/bin/streamsrv:handoff"])
        client.write_file(pod, "/tmp/ticket", ticket.encode(ticket_for(node, "echo", mark)))
        anew = sync.Client(LAB / "admin.kubeconfig", transport=transport, handoff=True)
        assert anew.run(pod, ["ls", "/tmp/asked"]).stdout == b"/tmp/asked\n"
    finally:
        admin.output("delete", "pod", pod, "--wait=false")
    assert audited(node, mark) == []
