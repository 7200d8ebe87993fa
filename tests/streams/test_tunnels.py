"""Tunnels: `port-forward -R`, `LOCAL:HOST:PORT` and `/udp`, and what they may not do."""

import random
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import dns.message
import dns.rcode
import dns.rrset
import msgspec
import pytest

from streamsrv import Stdio, StreamError, Unsupported, sync
from streamsrv.protocols.tunnel import MAX_PAYLOAD, Frame, Kind
from streamsrv.server.runtime.oci.confinement import Seccomp, network_confinement
from streamsrv.server.unix.network import inside, open_namespace
from streamsrv.wire.tunnel import MAX_FLOWS
from tests.client.support import Cli
from tests.support.cutter import Cutter
from tests.support.node import api, condition, unique
from tests.support.tools import LAB
from tests.support.waiting import wait_until
from . import host
from .targets import LAB_PODS, ONCE, manifest, on
from .tcp import receive, send_and_end

DATA = random.Random(1).randbytes(5_000_000)


def connect(port):
    return socket.create_connection(("127.0.0.1", port), 30)


@contextmanager
def listening(sock=None):
    with sock or socket.create_server(("127.0.0.1", 0)) as listener:
        listener.listen(2 * MAX_FLOWS)
        listener.settimeout(30)
        yield listener, listener.getsockname()[1]


def accept(listener):
    (sock := listener.accept()[0]).settimeout(30)
    return sock


@pytest.fixture(params=["connect", "listen"])
def pairs(request, target):
    """Gives a function that makes a connection through a tunnel, and returns both of its ends."""

    @contextmanager
    def tunnel(kubeconfig=None):
        client = sync.Client(kubeconfig or target.kubeconfig)
        is_reverse = request.param == "listen"
        with listening(None if is_reverse else target.pod_socket()) as (listener, port):
            if is_reverse:
                opening = client.reverse_forward("sleeper", port)
            else:
                opening = client.forward("sleeper", port, host="localhost")
            with opening as entrance:

                def pair():
                    near = stack.enter_context(
                        target.pod_socket() if is_reverse else socket.socket()
                    )
                    near.settimeout(30)
                    near.connect(("127.0.0.1", entrance))
                    return near, stack.enter_context(accept(listener))

                yield pair

    with ExitStack() as stack:
        yield tunnel


def reset(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


@on(["process", "cri", "runc", "under-kubelet"], ONCE)
@pytest.mark.sampled
def test_every_byte_and_each_kind_of_end_pass_beside_a_stalled_connection(pairs):
    with pairs() as pair, ThreadPoolExecutor() as pool:
        for stalled in pair():
            stalled.setblocking(False)
            with suppress(BlockingIOError):
                while True:
                    stalled.send(DATA)
        for first, second in pair(), reversed(pair()):
            for sender, receiver in (first, second), (second, first):
                sending = pool.submit(send_and_end, sender, DATA)
                assert receive(receiver) == DATA
                sending.result()
        for first, second in pair(), reversed(pair()):
            reset(first)
            with pytest.raises(ConnectionResetError):
                second.recv(1)
        left_open = pair()
    for sock in left_open:
        with pytest.raises(ConnectionResetError):
            sock.recv(1)


def test_a_cut_resets_both_ends(pairs, target, tmp_path):
    resets = []
    with (
        Cutter.before(target.kubeconfig, tmp_path, allowance=lambda: 100_000) as cutter,
        suppress(StreamError),  # it ends a reverse forward
        pairs(cutter.kubeconfig) as pair,
    ):
        ends = pair()
        ends[0].sendall(bytes(100_000))
        for sock in ends:
            with pytest.raises(ConnectionResetError):
                receive(sock)
            resets.append(sock)
    assert len(resets) == 2


def test_the_number_of_connections_is_bounded(target, caplog):
    client = sync.Client(target.kubeconfig)
    with (
        listening() as (listener, port),
        client.forward("sleeper", port, host="127.0.0.1") as local,
        ExitStack() as stack,
    ):
        for _ in range(MAX_FLOWS):
            stack.enter_context(connect(local))
            stack.enter_context(accept(listener))
        with pytest.raises(ConnectionResetError), connect(local) as sock:
            sock.recv(1)
    assert f"at most {MAX_FLOWS}" in caplog.text


def test_a_client_that_sends_more_than_its_credit_is_cut_off(target):
    client = sync.Client(target.kubeconfig)
    with listening() as (_, port):
        frames = [Frame(Kind.OPEN, 1), *[Frame(Kind.DATA, 1, bytes(MAX_PAYLOAD))] * 2]
        command = ["streamsrv:connect", "localhost", str(port)]
        for stdin, why in (
            (b"".join(map(Frame.encode, frames)), "allowed"),
            (b"GET / HTTP", "frame"),
        ):
            with client.exec("sleeper", command, stdio=Stdio(True)) as process:
                process.stdin.send_all(stdin)
                with pytest.raises(StreamError, match=why):
                    process.wait()


@on(["process", "cri"], ONCE)
@pytest.mark.sampled
def test_the_command_line_and_nothing_listens_once_it_has_gone(target):
    def can_connect(port):
        with target.pod_socket() as sock:
            return not sock.connect_ex(("127.0.0.1", port))

    with (
        Cli(target.kubeconfig) as cli,
        listening() as (here, local),
        listening(target.pod_socket()) as (there, remote),
    ):
        routes = f":127.0.0.1:{remote}", "-R", f":127.0.0.1:{local}"
        client = cli.start("port-forward", "--address=127.0.0.1", "sleeper", *routes)
        forward, reverse = (client.stdout.readline().decode().split() for _ in range(2))
        port = int(reverse[4])
        with connect(int(forward[2].partition(":")[2])), accept(there):
            assert can_connect(port)
            accept(here).close()
        assert "Address already in use" in cli.error("port-forward", "sleeper", f"-R{port}:1")
        client.kill()
        wait_until(lambda: not can_connect(port))


def datagram_socket(stack, sock, port=0):
    stack.enter_context(sock).settimeout(30)
    sock.bind(("127.0.0.1", port))
    return sock


def test_datagrams_keep_their_boundaries_and_their_senders(target):
    with ExitStack() as stack:
        far = datagram_socket(stack, socket.socket(type=socket.SOCK_DGRAM))
        opening = sync.Client(target.kubeconfig).forward("sleeper", far.getsockname()[1], udp=True)
        address = "127.0.0.1", stack.enter_context(opening)
        first = datagram_socket(stack, socket.socket(type=socket.SOCK_DGRAM))
        for number in range(2 * MAX_FLOWS):  # the oldest senders make way
            with ExitStack() as own:
                near = datagram_socket(own, socket.socket(type=socket.SOCK_DGRAM))
                near = near if number % 2 else first
                near.sendto(data := DATA[: (0, 1, 1400, 65507)[number % 7 % 4]], address)
                got, sender = far.recvfrom(70000)
                far.sendto(got[::-1], sender)
                assert (got, near.recv(70000)) == (data, data[::-1])


@pytest.fixture
def create():
    with ExitStack() as stack:

        def create(script="sleep inf", spec=(), annotations=(), **options):
            pod = manifest(name := unique("tunnel"), script, **options)
            pod["spec"] |= {"nodeName": "real", **dict(spec)}
            pod["metadata"]["annotations"] = dict(annotations)
            api("POST", LAB_PODS, pod)
            stack.callback(api, "DELETE", f"{LAB_PODS}/{name}")
            wait_until(lambda: condition(api("GET", f"{LAB_PODS}/{name}"), "Ready") == "True", 90)
            return name

        yield create


def answer_queries(sock, asked):
    """A DNS server that knows one name."""
    with suppress(OSError):
        while True:
            data, sender = sock.recvfrom(4096)
            answer = dns.message.make_response(query := dns.message.from_wire(data))
            asked.append(name := query.question[0].name.to_text())
            if name == "db.shop.test.":
                answer.answer.append(dns.rrset.from_text(name, 5, "IN", "CNAME", "real.test."))
                answer.answer.append(dns.rrset.from_text("real.test.", 5, "IN", "A", "127.0.0.1"))
            else:
                answer.set_rcode(dns.rcode.NXDOMAIN)
            sock.sendto(answer.to_wire(), sender)


@on(["cri"], ONCE)
def test_a_tunnel_has_the_containers_names_network_user_and_ports(target, create, caplog):
    dns_config = {"nameservers": ["127.0.0.1"], "searches": ["other.test", "shop.test"]}
    spec = {
        "dnsPolicy": "None",
        "dnsConfig": dns_config,
        "hostAliases": [{"ip": "127.0.0.1", "hostnames": ["alias"]}],
        "securityContext": {
            "runAsUser": 1234,
            "seccompProfile": {"type": "RuntimeDefault"},
            "sysctls": [{"name": "net.ipv4.ip_unprivileged_port_start", "value": "100"}],
        },
    }
    mark = str(random.SystemRandom().randrange(10**8, 10**9))
    pod = create(f"echo page > /tmp/index.html; httpd -p 8080 -h /tmp; sleep {mark}; :", spec)
    client, asked = sync.Client(target.kubeconfig), []
    wait_until(lambda: pod in [each.name for each in client.pods()])
    namespace = f"/proc/{wait_until(lambda: host.pids_with(mark))[0]}/ns/net"
    with open_namespace(namespace) as opened, inside(opened):
        resolver = socket.socket(type=socket.SOCK_DGRAM)
    with ExitStack() as stack:
        datagram_socket(stack, resolver, 53)
        threading.Thread(target=answer_queries, args=(resolver, asked), daemon=True).start()
        for name in "db", "alias":
            with client.forward(pod, 8080, host=name) as port, connect(port) as sock:
                sock.sendall(b"GET / HTTP/1.0\r\n\r\n")
                assert receive(sock).endswith(b"page\n")
        assert asked == ["db.other.test.", "db.other.test.", "db.shop.test."]
        # Neither the node's own name nor its loopback is within reach.
        _, nodes_port = stack.enter_context(listening())
        for name, why in (socket.gethostname(), "does not know"), ("127.0.0.1", "refused"):
            with (
                client.forward(pod, nodes_port, host=name) as port,
                pytest.raises(ConnectionResetError),
                connect(port) as sock,
            ):
                sock.recv(1)
            assert why in caplog.records[-1].message
    with pytest.raises(StreamError, match="may not listen on port 99"):
        client.reverse_forward(pod, 1, remote_port=99).__enter__()
    with (
        pytest.raises(StreamError, match="stopped"),
        client.reverse_forward(pod, 1, remote_port=100),
    ):
        rows = [
            line.split() for line in client.read_file(pod, "/proc/net/tcp").decode().splitlines()
        ]
        assert [row[7] for row in rows if row[1] == "0100007F:0064"] == ["1234"]
        with open_namespace(namespace) as opened:
            api("DELETE", f"{LAB_PODS}/{pod}")
            wait_until(lambda: not is_listening_in(opened, 100), 60)


def is_listening_in(namespace, port):
    with inside(namespace):
        return f" 0100007F:{port:04X} " in Path("/proc/thread-self/net/tcp").read_text()


@on(["cri"], ONCE)
def test_refusals(target, create):
    pod, client = create(annotations={"streamsrv/tunnels": "false"}), sync.Client(target.kubeconfig)
    wait_until(lambda: pod in [each.name for each in client.pods()])
    for opening in client.forward(pod, 80, host="a"), client.reverse_forward(pod, 80):
        with pytest.raises(StreamError, match='streamsrv/tunnels: "false"'), opening:
            pass
    stock = sync.Client(LAB / "admin.kubeconfig")
    with pytest.raises(Unsupported, match="--builtins"), stock.forward("sleeper", 53, udp=True):
        pass
    with pytest.raises(StreamError, match="not a host"), client.forward("sleeper", 1, host="-e"):
        pass


@pytest.mark.containerd
@on(["cri"], ONCE)
def test_in_gvisor_only_the_sandbox_itself_connects(target, create):
    script = "echo page > /tmp/index.html; exec httpd -f -p 8080 -h /tmp"
    pod, client = create(script, runtime_class="gvisor"), sync.Client(target.kubeconfig)
    wait_until(lambda: pod in [each.name for each in client.pods()])
    with client.forward(pod, 8080, host="127.0.0.1") as port, connect(port) as sock:
        sock.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert receive(sock).endswith(b"page\n")
    for opening in client.forward(pod, 53, udp=True), client.reverse_forward(pod, 80):
        with pytest.raises(StreamError, match="not possible in a sandbox"), opening:
            pass


@pytest.mark.parametrize(
    ("process", "rule", "why"),
    [
        ({"apparmorProfile": "cri-containerd.apparmor.d"}, None, ""),
        ({"apparmorProfile": "no-network"}, None, "AppArmor"),
        ({"selinuxLabel": "system_u:system_r:container_t:s0:c1,c2"}, None, ""),
        ({"selinuxLabel": "system_u:system_r:mine_t:s0"}, None, "SELinux"),
        ({}, {"names": ["connect"]}, "seccomp"),
        (
            {},
            {"names": ["socket"], "args": [{"index": 0, "value": 2, "op": "SCMP_CMP_EQ"}]},
            "seccomp",
        ),
        ({}, {"names": ["socket"], "args": [{"index": 0, "value": 16, "op": "SCMP_CMP_EQ"}]}, ""),
    ],
)
def test_a_profile_that_may_limit_the_network_rules_tunnels_out(process, rule, why):
    rules = [rule | {"action": "SCMP_ACT_ERRNO"}] if rule else []
    found = network_confinement(process, msgspec.convert({"syscalls": rules}, Seccomp))
    assert why in found and bool(why) == bool(found)
