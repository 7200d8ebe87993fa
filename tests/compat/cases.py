"""Requests that a release's server has answered, and that today's must answer in the same way.

A case makes its requests and returns what the client saw. `observe` adds what the server wrote
to its audit log and added to its counters. Cases may be added; a release's fixtures hold those
that existed when they were made, so an existing case must keep its name and its requests.
"""

import json
import re
import socket
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.observing import json_lines
from tests.server.wire import (
    UPGRADES,
    Exec,
    ask,
    connect,
    credentials,
    exec_path,
    head,
    read_response,
    read_to_end,
    run_path,
)
from tests.support.server import ServerProcess
from tests.support.tools import STREAMSRV
from tests.support.waiting import wait_until

from .release import RELEASES, output_of

CASES = {}
TRANSPORTS = ["websocket", "spdy", "h2"]
MAX_SESSIONS = 3
PODS = "/api/v1/namespaces/default/pods"
OTHER_PODS = "/api/v1/namespaces/other/pods"
VARYING = {
    r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d": "<time>",
    r"(?<=<time>\.)\d{9}": "<nanoseconds>",
    r"(?<=<time>\.)\d{6}": "<microseconds>",
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}": "<uuid>",
    r"(?<=127\.0\.0\.1:)\d+": "<port>",
    r"(?<=process://)\d+": "<pid>",
    r'(?<="resourceVersion": ")\d+': "<version>",
    r'(?<="duration": )(?!0\.0,)\d+\.[\de-]+': '"<seconds>"',
    r'(?<="ports": \[)\d{5}': '"<port>"',
    r"(?<=\.streamsrv-cp-)[0-9a-f]{12}": "<random>",
    r'(?<=streamsrv-)\d[^"]*': "<release>",
    r'(?<=bad client certificate: )[^"]+': "<OpenSSL's reason>",
    r"(?<=linux/)\w+": "<machine>",
}


class AuditedServer(ServerProcess):
    """A server that audits and records, and `client`, the command line of a released client."""

    def __init__(self, folder, client, *flags, program=STREAMSRV):
        self.folder, self.client, self.program = folder, client, program
        self.audit_log, self.casts = folder / "audit.jsonl", folder / "casts"
        flags += (f"--pods={RELEASES.parent}/pods.yaml", f"--audit-log={self.audit_log}")
        flags += (f"--record-dir={self.casts}", "--record-input", "--node-name=node")
        flags += (f"--max-sessions={MAX_SESSIONS}", "--allow-group=ops")
        super().__init__(folder, *flags, program=program, cwd=folder.parent)

    def scrape(self):
        return self.request("/metrics").body.decode()

    def counts(self):
        found = re.findall(r"(?m)^(streamsrv_\w+_total\S*) (.+)", self.scrape())
        return {series.replace('"', ""): float(count) for series, count in found}

    def user(self, name, *flags):
        """A TLS context with a certificate from `streamsrv certs`."""
        if not (self.folder / f"{name}.crt").exists():
            where = f"--state-dir={self.state}", f"--out={self.folder}"
            output_of(*self.program, "certs", name, *where, *flags)
        return credentials(self, name, self.folder)


def wait_for_pods(server):
    wait_until(lambda: server.request(f"{PODS}/sleeper/log").body)
    wait_until(lambda: b"Succeeded" in server.request(f"{OTHER_PODS}/finished").body)
    wait_until(lambda: b"waiting" not in server.request("/pods").body)


def without_what_varies(value):
    text = json.dumps(value)
    for pattern, placeholder in VARYING.items():
        text = re.sub(pattern, placeholder, text)
    return json.loads(text)


def observe(name, server):
    """Run a case. One that needs flags gets a server of its own, which it may stop."""

    def sessions_have_ended():
        log = server.audit_log.read_bytes()
        started, refused = (log.count(b'"outcome": "%s"' % o) for o in (b"started", b"refused"))
        return log.count(b"\n") == 2 * started + refused

    function, flags = CASES[name]
    with ExitStack() as stack:
        if flags:
            folder = server.folder / function.__name__
            own = AuditedServer(folder, server.client, *flags, program=server.program)
            server = stack.enter_context(own)
        wait_until(sessions_have_ended)
        earlier, before = server.audit_log.stat().st_size, server.counts()
        answer = function(server)
        wait_until(sessions_have_ended)
        after = server.counts() if server.process.poll() is None else {}
    lines = list(map(json.loads, server.audit_log.read_bytes()[earlier:].splitlines()))
    ids = list(dict.fromkeys(line["id"] for line in lines))
    return {
        "answer": without_what_varies(answer),
        # As text, since the order of the fields and 0 against 0.0 are part of the format.
        "audit": [json.dumps(without_what_varies(line)).replace('"', "'") for line in lines],
        "same id": [ids.index(line["id"]) for line in lines],
        "counted": sorted(
            f"{series} +{count - before.get(series, 0):g}"
            for series, count in after.items()
            if count != before.get(series, 0)
        ),
    }


def case(*variants, flags=()):
    def register(function):
        name = function.__name__.replace("_", " ")
        for variant in variants:
            CASES[f"{name}, {variant}"] = partial(function, variant=variant), flags
        if not variants:
            CASES[name] = function, flags
        return function

    return register


# Single requests. After an accepted upgrade, the client disconnects.


def request(server, way, path, method="GET", headers=None, tls=None):
    fields = {}
    if way in ("h2", "tunnel"):
        status, body = ask(server, way, path, method, headers, tls)
    else:
        with connect(server, tls) as sock:
            sock.sendall(head(path, method, UPGRADES.get(way, {}) | (headers or {})))
            response = read_response(sock)
        status, body = response.status, response.body
        fields = {name.lower(): value for name, value in response.getheaders()}
        fields = {n: v for n, v in fields.items() if n not in ("date", "content-length")}
    body = json.loads(body) if body.startswith(b"{") else body.decode()
    return {"status": status, "headers": fields, "body": body}


SLEEP = "command=sleep&command=inf"
V4 = {"Sec-WebSocket-Protocol": "v4.channel.k8s.io"}
TUNNEL = {"Sec-WebSocket-Protocol": "SPDY/3.1+portforward.k8s.io"}
FORWARD = {"X-Stream-Protocol-Version": "portforward.k8s.io"}
REQUESTS = [
    *(
        ("http/1.1", path)
        for path in (
            *("/healthz", "/version", "/api", "/apis", "/api/v1", "/api/v1/namespaces/default"),
            *("/nothing", "/api/nothing", "/openapi/v2", PODS, f"{PODS}/sleeper", f"{PODS}/gone"),
            "/api/v1/pods?labelSelector=app%3Dsleeper",
            f"{PODS}?watch=1&timeoutSeconds=1",
            *(f"{PODS}/sleeper/log?{q}" for q in ("", "timestamps=1", "previous=1", "tailLines=x")),
            *(f"{PODS}/sleeper/log?{q}" for q in ("tailLines=-1", "container=gone")),
            *(f"{PODS}/gone/log", f"{OTHER_PODS}/pair/log", f"{PODS}/sleeper/portforward"),
            *(f"/containerLogs/default/{p}" for p in ("sleeper/main", "sleeper/gone", "gone/main")),
            *(f"/containerLogs/default/sleeper/main?{q}" for q in ("limitBytes=2", "tailLines=x")),
            *(run_path("true"), exec_path("true"), f"{PODS}/sleeper/exec?{SLEEP}&stdout=1"),
        )
    ),
    *(
        (way, run_path(line), "POST")
        for way in ("http/1.1", "h2")
        for line in ("echo a b", "false", "no-such-program", "")
    ),
    ("http/1.1", "/run/default/gone/main?cmd=true", "POST"),
    ("http/1.1", "/run/default/sleeper/wrong-uid/main?cmd=true", "POST"),
    ("http/1.1", f"{PODS}/sleeper", "DELETE"),
    ("http/1.1", exec_path("true"), "PUT"),
    ("h2", f"{PODS}/sleeper/log"),
    *(
        (way, path)
        for way in ("spdy", "websocket", "tunnel")
        for path in (
            exec_path("sleep", "inf"),
            f"{PODS}/sleeper/exec?{SLEEP}&stdout=true",
            "/attach/default/sleeper/main?output=1",
            f"{PODS}/sleeper/attach?stdout=true",
            exec_path("true", pod="gone"),
            f"{PODS}/gone/exec?{SLEEP}&stdout=true&container=main",
        )
    ),
    *(
        ("websocket", path)
        for path in (
            *(exec_path(), exec_path("true", output=0), exec_path("a\0b")),
            *(f"/exec/default/sleeper/{c}?{SLEEP}&output=1" for c in ("gone", "wrong-uid/main")),
            *(f"{PODS}/sleeper/exec?{q}" for q in (SLEEP, "stdout=1", "stdout=1&container=gone")),
            *(f"{OTHER_PODS}/{pod}/exec?{SLEEP}&stdout=1" for pod in ("pair", "finished")),
            *(f"/{verb}/other/finished/main?{SLEEP}&output=1" for verb in ("exec", "attach")),
            f"{PODS}/sleeper/log",
        )
    ),
    ("spdy", f"{PODS}/sleeper/log"),
    ("spdy", exec_path("sleep", "inf"), "POST", {"X-Stream-Protocol-Version": "v2.channel.k8s.io"}),
    ("spdy", exec_path("true"), "POST", {"X-Stream-Protocol-Version": "v9"}),
    ("websocket", exec_path("sleep", "inf"), "GET", V4),
    ("websocket", exec_path("true"), "GET", {"Sec-WebSocket-Protocol": "v9"}),
    ("websocket", exec_path("true"), "GET", {"Origin": "https://elsewhere.example"}),
    *(
        (way, path, "GET", offer)
        for way, offer in (("spdy", FORWARD), ("websocket", TUNNEL))
        for pod in ("sleeper", "gone")
        for path in (f"/portForward/default/{pod}", f"{PODS}/{pod}/portforward")
    ),
    ("websocket", "/portForward/default/sleeper?port=x", "GET", V4),
    ("websocket", "/portForward/default/gone?port=80", "GET", V4),
    ("websocket", "/portForward/default/sleeper?port=80"),
    ("websocket", f"{PODS}/sleeper/portforward?ports=0", "GET", V4),
]
for way, path, *rest in REQUESTS:
    name = " ".join([way, *rest[:1], path, *(rest[1].values() if rest[1:] else ())])
    CASES[name] = lambda server, given=(way, path, *rest): request(server, *given), ()


@case("/pods", "/runningpods")
def the_kubelet_lists_pods(server, variant):
    answer = request(server, "http/1.1", variant)
    pods = {pod["metadata"]["name"]: pod for pod in answer["body"].pop("items")}
    return answer | {"sleeper": pods["sleeper"], "has finished": "finished" in pods}


@case("exec", "attach", "run", "portForward")
def a_path_with_the_uid(server, variant):
    uid = json.loads(server.request(f"{PODS}/sleeper").body)["metadata"]["uid"]
    path = f"/{variant}/default/sleeper/{uid}"
    if variant == "portForward":
        return request(server, "spdy", path, "POST", FORWARD)
    way = "http/1.1" if variant == "run" else "spdy"
    return request(server, way, f"{path}/main?{SLEEP}&output=1&cmd=true", "POST")


EVERY_VERB = [
    ("spdy", exec_path("sleep", "inf")),
    ("tunnel", f"{PODS}/sleeper/exec?{SLEEP}&stdout=true"),
    ("websocket", f"{PODS}/sleeper/attach?stdout=true&container=main"),
    ("h2", run_path("true"), "POST"),
    ("spdy", "/portForward/default/sleeper", "POST", FORWARD),
    ("websocket", f"{PODS}/sleeper/portforward?ports=80", "GET", V4),
    ("http/1.1", "/containerLogs/default/sleeper/main"),
    ("http/1.1", f"{PODS}/sleeper/log"),
]
READS = [("http/1.1", p) for p in (PODS, f"{PODS}/sleeper", f"{PODS}?watch=1", "/metrics", "/api")]


@case()
def unauthenticated(server):
    return [request(server, *r, tls=credentials(server, None)) for r in EVERY_VERB + READS]


@case()
def forbidden(server):
    tls = partial(server.user, "mallory", "--group=guests")
    return [request(server, *r, tls=tls()) for r in EVERY_VERB + READS]


@case()
def allowed_by_group(server):
    tls = server.user("alice", "--group=ops", "--group=dev")
    return request(server, "http/1.1", run_path("true"), "POST", tls=tls)


@case()
def a_certificate_that_is_not_for_clients(server):
    size = server.audit_log.stat().st_size
    with pytest.raises(OSError):
        ask(server, "http/1.1", "/healthz", tls=credentials(server, "server"))
    wait_until(lambda: server.audit_log.stat().st_size > size)


@case()
def too_many_sessions(server):
    with ExitStack() as stack:
        held = [stack.enter_context(Exec(server, "cat")) for _ in range(MAX_SESSIONS)]
        answers = [request(server, *r) for r in EVERY_VERB]
        return answers, [session.finish() for session in held]


@case()
def too_long_a_command(server):
    return request(server, "websocket", exec_path("x" * 300_000))


@case()
def too_long_a_name(server):
    return request(server, "websocket", exec_path("true", pod="p" * 300))


@case()
def not_http(server):
    with connect(server) as sock:
        sock.sendall(b"nonsense\r\n\r\n")
        return read_response(sock).status


# Whole sessions


@case("cat; echo é >&2; exit 3", "cat", "cat; kill -9 $$")
def exec_completes(server, variant):
    with Exec(server, "sh", "-c", variant, error=1) as session:
        session.echoes(b"12345")
        return session.finish(), session.output.decode(), session.received[2].decode()


@case()
def exec_cannot_start(server):
    with Exec(server, "no-such-program") as session:
        return session.status()


@case()
def exec_is_left(server):
    with Exec(server, "cat") as session:
        session.echoes(b"12345")


@case()
def exec_gets_an_unmasked_frame(server):
    with connect(server) as sock:
        sock.sendall(head(exec_path("sleep", "inf"), headers=UPGRADES["websocket"]))
        assert read_response(sock).status == 101
        sock.sendall(b"\x82\x01\x00")
        read_to_end(sock)


@case()
def followed_logs_are_left(server):
    with connect(server) as sock:
        sock.sendall(head(f"{PODS}/sleeper/log?follow=true"))
        received = b""
        while b"hello" not in received:
            received += (data := sock.recv(65536))
            assert data, received


@case(flags=["--idle-timeout=100ms"])
def idle_timeout(server):
    with Exec(server, "cat") as session:
        return session.status()


@case(flags=["--stream-creation-timeout=100ms"])
def stream_creation_timeout(server):
    with connect(server) as sock:
        sock.sendall(head(exec_path("true"), headers=UPGRADES["spdy"]))
        assert read_response(sock).status == 101
        wait_until(lambda: len(json_lines(server.audit_log)) == 2)


@case(flags=["--shutdown-grace=0"])
def shutdown(server):
    with Exec(server, "cat") as session:
        session.echoes(b"12345")
        server.process.terminate()
        return session.status(), server.process.wait(30)


def record(server):
    """Hold a session on a terminal, and return the path of its recording."""
    wait = "until [ \"$(stty size)\" = '40 132' ]; do sleep 0.01; done"
    script = f"stty raw -echo; printf 'ready é '; {wait}; printf 'resized '; head -c 5"
    with Exec(server, "sh", "-c", script, tty=1) as session:
        session.expect("é ".encode())
        session.resize(132, 40)
        session.expect(b"resized ")
        session.echoes(b"typed")
        assert session.status()["status"] == "Success"
    return server.casts / f"{json_lines(server.audit_log)[-1]['id']}.cast"


@case()
def exec_on_a_terminal(server):
    return oct(record(server).stat().st_mode), oct(server.casts.stat().st_mode)


def metric_names(server):
    """The type of each metric, and its series with their labels, after one exec."""
    exec_is_left(server)
    wait_until(lambda: not server.metric("streamsrv_active_sessions"))
    return {
        family.name: {
            "type": family.type,
            "series": {" ".join([s.name, *map("=".join, s.labels.items())]): 1 for s in samples},
        }
        for family in text_string_to_metric_families(server.scrape())
        if (samples := family.samples)
    }


# The released client


def client(server, transport, verb, *arguments):
    flags = [f"--kubeconfig={server.kubeconfig}", f"--transport={transport}"]
    return [*server.client, "-m", "streamsrv", verb, *flags, *arguments]


def run_client(server, *arguments, input=b""):
    argv = client(server, *arguments)
    done = subprocess.run(argv, input=input, capture_output=True, timeout=60, cwd=server.folder)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


@case("auto", *TRANSPORTS)
def the_released_client_execs(server, variant):
    command = ["-i", "sleeper", "--", "sh", "-c", "wc -c; echo oops >&2; exit 3"]
    code, out, err = run_client(server, variant, "exec", *command, input=bytes(10**6))
    assert (code, out, err.splitlines()[0]) == (3, "1000000\n", "oops")
    return err


@case(*TRANSPORTS)
def the_released_client_attaches(server, variant):
    target = ["-i", "-n", "other", "readers", "-c", variant]
    answer = run_client(server, variant, "attach", *target, input=b"this\n")
    assert answer[:2] == (0, "read this\n"), answer
    return answer


@case(*TRANSPORTS)
def the_released_client_copies(server, variant):
    (server.folder / "original").write_bytes(data := bytes(range(256)) * 2000)
    remote = f"sleeper:copy-{variant}"  # the pod's working directory is the server's
    assert run_client(server, variant, "cp", "original", remote) == (0, "", "")
    assert run_client(server, variant, "cp", remote, variant) == (0, "", "")
    assert (server.folder / variant).read_bytes() == data


@case(*TRANSPORTS)
def the_released_client_reads_logs(server, variant):
    assert run_client(server, variant, "logs", "sleeper") == (0, "hello\n", "")


@contextmanager
def upper_case_service():
    """The port of a service that answers one connection, after that connection's EOF."""

    def answer():
        with listener.accept()[0] as sock:
            sock.sendall(read_to_end(sock).upper())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        (thread := threading.Thread(target=answer)).start()
        yield listener.getsockname()[1]
        thread.join()


@case(*TRANSPORTS)
def the_released_client_forwards(server, variant):
    with upper_case_service() as port:
        argv = client(server, variant, "port-forward", "--address=127.0.0.1", "sleeper", f":{port}")
        with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
            try:
                local = int(re.search(r":(\d+) ->", process.stdout.readline())[1])
                with socket.create_connection(("127.0.0.1", local), 30) as sock:
                    sock.sendall(b"hello")
                    sock.shutdown(socket.SHUT_WR)
                    assert read_to_end(sock) == b"HELLO"
            finally:
                process.kill()


LIBRARY_USER = """
import sys, streamsrv, trio
for transport in sys.argv[2:]:
    client = streamsrv.Client(sys.argv[1], transport=transport)
    command = ["sh", "-c", "cat; echo oops >&2; exit 3"]
    print(trio.run(lambda: client.run("sleeper", command, stdin=b"in")))
    for pod, program in ("gone", "true"), ("sleeper", "no-such-program"):
        try:
            trio.run(client.run, pod, [program])
        except streamsrv.StreamError as error:
            print(type(error).__name__, error)
"""


@case()
def the_released_library(server):
    lines = output_of(*server.client, "-c", LIBRARY_USER, server.kubeconfig, *TRANSPORTS)
    assert lines.count("Result(exit_code=3, stdout=b'in', stderr=b'oops\\n')") == len(TRANSPORTS)
    return lines.splitlines()
