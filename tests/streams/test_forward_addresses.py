"""Which of a pod's addresses a port-forward reaches."""

import socket
import subprocess

from tests.support.waiting import wait_until
from . import host
from .targets import ONCE, manifest, on
from .tcp import Forward, receive

NODE_IP = "192.0.2.1"  # the lab's


def listen_on(target, address, pod="sleeper"):
    """Have the next `Forward` lead to a socket that is bound to `address` in the pod's network."""
    network = target.kubectl.sh("readlink /proc/self/ns/net", pod).strip()
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    sock = target.enter_context(host.socket_in(network, family))
    sock.bind((address, 0))
    sock.settimeout(host.TIMEOUT)
    target.pod_socket = lambda _: sock


@on({"cri", "under-kubelet"})
def test_a_pod_that_listens_only_on_its_own_address(target):
    listen_on(target, target.status("sleeper")["podIP"])
    Forward(target).fetch_page()


@on({"runc"}, ONCE)
def test_a_bare_container_that_listens_only_on_its_own_addresses(target):
    target.configure()
    pid = host.init_of(target.kubectl.sh("readlink /proc/self/ns/pid").strip())
    for address in "198.51.100.7", "2001:db8::7":
        add = ["ip", "address", "add", address, "dev", "lo"]
        subprocess.run(["nsenter", f"--target={pid}", "--net", *add], check=True)
        listen_on(target, address)
        Forward(target).fetch_page()


@on({"cri"}, ONCE)
def test_an_error_names_the_addresses(target):
    target.configure("--forward-errors=report")
    forward = Forward(target, listen=False)
    forward.dial()
    tried = f"Connection refused (tried 127.0.0.1, ::1, {target.status('sleeper')['podIP']})"
    assert tried.encode() in host.finish(forward.kubectl)[2]


@on({"cri", "node"}, ONCE)
def test_the_nodes_address_is_not_a_pods_own(target):
    pod = manifest(name := "on-the-nodes-network", "sleep inf")
    pod["spec"]["hostNetwork"] = True
    target._create(pod)
    wait_until(lambda: target.status(name).get("phase") == "Running", 90)
    listen_on(target, NODE_IP, name)
    assert receive(Forward(target, pod=name).dial()) == b""
    target.server.wait_for_log(f"{name}: Connection refused (tried 127.0.0.1, ::1)")
