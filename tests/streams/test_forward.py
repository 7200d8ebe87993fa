"""kubectl port-forward: SPDY, and SPDY tunnelled in WebSocket."""

import random
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.support.waiting import wait_until
from . import host
from .targets import EVERY_KUBECTL, MAIN, STALL_TIMEOUT, WITH_PODS, on, scaled
from .tcp import Forward, abort, fill, receive

MiB = 2**20


@on(WITH_PODS, EVERY_KUBECTL)
@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_INET6], ids=["ipv4", "ipv6"])
@pytest.mark.sampled
def test_a_half_closed_client_still_gets_its_answer(target, family):
    client, pod = Forward(target, family).connect()
    request, answer = random.Random(1).randbytes(4 * MiB), random.Random(2).randbytes(4 * MiB)
    with ThreadPoolExecutor() as threads:
        received = threads.submit(receive, pod)
        client.sendall(request)
        client.shutdown(socket.SHUT_WR)
        assert received.result() == request
        received = threads.submit(receive, client)
        pod.sendall(answer)
        pod.close()
        assert received.result() == answer


@on(WITH_PODS)
def test_many_connections_at_once_stay_apart(target):
    forward = Forward(target)
    pairs = [forward.connect() for _ in range(30)]
    for number, (client, pod) in enumerate(pairs):
        client.sendall(b"up%02d" % number)
        pod.sendall(b"down%02d" % number)
    for number, (client, pod) in enumerate(pairs):
        assert (receive(pod, 4), receive(client, 6)) == (b"up%02d" % number, b"down%02d" % number)


@on(WITH_PODS, EVERY_KUBECTL)
def test_a_refused_or_reset_connection_ends_no_other(target):
    forward = Forward(target, listen=False)
    assert receive(forward.dial()) == b""
    forward.listener.listen()
    client, pod = forward.connect()
    other_client, other_pod = forward.connect()
    abort(other_pod)
    assert receive(other_client) == b""
    pod.sendall(b"still here")
    assert receive(client, 10) == b"still here"
    forward.fetch_page()


@on(MAIN)
@pytest.mark.sampled
def test_forward_errors_report(target):
    target.configure("--forward-errors=report")
    forward = Forward(target, listen=False)
    forward.dial()
    code, _, errors = host.finish(forward.kubectl)
    assert code == 1
    assert b"error forwarding port %d to pod sleeper" % forward.listener.getsockname()[1] in errors
    assert b"refused" in errors


@on(WITH_PODS)
@pytest.mark.sampled
def test_a_pod_socket_that_never_reads_holds_up_others_only_for_a_while(target):
    forward = Forward(target)
    (uploader, deaf), (client, pod) = forward.connect(), forward.connect()
    with ThreadPoolExecutor() as threads:
        upload = threads.submit(uploader.sendall, bytes(128 * MiB))
        wait_until(lambda: select.select([deaf], [], [], 0)[0])
        time.sleep(STALL_TIMEOUT / 2)  # so that the request is likely to queue behind the upload
        client.sendall(b"GET")
        assert receive(pod, 3) == b"GET"
        assert isinstance(upload.exception(), ConnectionError)
    pod.sendall(b"page")
    assert receive(client, 4) == b"page"
    with pytest.raises(ConnectionResetError):  # it must not take the part for the whole
        receive(deaf)


@on({"process", "under-kubelet"})
@pytest.mark.sampled
def test_a_lone_upload_outlasts_a_pause_of_the_pod(target):
    client, pod = Forward(target).connect()
    size = fill(client)
    time.sleep(scaled(2 * STALL_TIMEOUT, 60))
    client.shutdown(socket.SHUT_WR)
    assert len(receive(pod)) == size


def test_a_stall_timeout_of_zero_resets_nothing(target):
    target.configure("--forward-stall-timeout=0")
    forward = Forward(target)
    (client, pod), _ = forward.connect(), forward.connect()
    size = fill(client)
    time.sleep(2)
    client.shutdown(socket.SHUT_WR)
    assert len(receive(pod)) == size


@on(WITH_PODS)
@pytest.mark.sampled
def test_an_aborted_download_is_closed_and_ends_no_other(target):
    forward = Forward(target)
    client, pod = forward.connect()

    def serve_for_ever():
        deadline = time.monotonic() + host.TIMEOUT
        while time.monotonic() < deadline:
            pod.sendall(bytes(MiB // 32))
            time.sleep(0.01)

    with ThreadPoolExecutor() as threads:
        download = threads.submit(serve_for_ever)
        assert len(receive(client, MiB)) == MiB
        abort(client)
        forward.fetch_page()
        assert isinstance(download.exception(), ConnectionError)


@on({"process"})
def test_a_half_close_is_not_taken_for_an_abort(target):
    early, early_pod = Forward(target).connect()
    early.shutdown(socket.SHUT_WR)
    assert receive(early_pod) == b""
    early_pod.sendall(bytes(MiB // 4))

    late, late_pod = Forward(target).connect()  # in mid-download, but it goes on reading
    late_pod.sendall(bytes(MiB // 4))
    assert len(receive(late, MiB // 4)) == MiB // 4
    late.shutdown(socket.SHUT_WR)
    assert receive(late_pod) == b""
    size = fill(late_pod)

    time.sleep(STALL_TIMEOUT)
    for client, pod, sent in ((early, early_pod, MiB // 4), (late, late_pod, size)):
        assert len(receive(client, sent)) == sent
        pod.sendall(b"more")
        assert receive(client, 4) == b"more"


@on(WITH_PODS)
def test_killing_kubectl_resets_the_sockets_in_the_pod(target):
    forward = Forward(target)
    _, pod = forward.connect()
    forward.kubectl.kill()
    with pytest.raises(ConnectionResetError):
        receive(pod)


@on(MAIN)
@pytest.mark.sampled
def test_kubectl_hears_that_the_pod_is_gone(target):
    pod, kill = target.mortal_pod()
    forward = Forward(target, pod=pod, listen=False)
    kill()
    wait_until(lambda: target.status(pod)["phase"] == "Failed")

    def exits():
        with suppress(ConnectionError):
            receive(forward.dial())
        return forward.kubectl.poll()

    assert wait_until(exits) == 1
    assert b"error forwarding port" in forward.kubectl.stderr.read()
