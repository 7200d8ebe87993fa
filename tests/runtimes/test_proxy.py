"""Calls through `--cri-listen`, with grpcio as both the client and the runtime."""

import queue
import random
import stat
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.support.server import ServerProcess
from tests.support.tools import STREAMSRV
from tests.support.waiting import wait_until

LARGE = [("grpc.max_receive_message_length", -1)]


class Upstream(grpc.GenericRpcHandler):
    """A runtime with methods that no CRI has."""

    def __init__(self, path):
        self.path = path
        self.abandoned = queue.Queue()
        self._server = grpc.server(ThreadPoolExecutor(8), [self], options=LARGE)
        self._server.add_insecure_port(f"unix:{path}")
        self._server.start()

    def service(self, details):
        method = getattr(self, details.method.removeprefix("/future.v9.Service/"), None)
        return method and grpc.stream_stream_rpc_method_handler(method)

    def echo(self, requests, context):
        sent = [pair for pair in context.invocation_metadata() if pair[0].startswith("x-")]
        context.send_initial_metadata(sent)
        context.set_trailing_metadata([("x-left", str(context.time_remaining()))])
        yield from requests

    def fail(self, requests, context):
        yield from requests
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, "100% naïve")

    def hang(self, requests, context):
        ended = threading.Event()
        context.add_callback(ended.set)
        yield b"hanging"
        self.abandoned.put(ended.wait(60))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()


def flags(folder):
    sockets = [
        f"--runtime-endpoint=unix://{folder}/up.sock",
        f"--cri-listen=unix://{folder}/s.sock",
    ]
    return ["--runtime=cri", *sockets]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proxy")
    with ServerProcess(folder, *flags(folder)):
        yield folder


@pytest.fixture
def upstream(folder):
    with Upstream(folder / "up.sock") as upstream:
        yield upstream


@pytest.fixture
def call(folder):
    with grpc.insecure_channel(f"unix:{folder}/s.sock", LARGE) as channel:

        def call(name, messages=(), timeout=60, **options):
            method = channel.stream_stream(f"/future.v9.Service/{name}")
            return method(iter(messages), timeout=timeout, **options)

        yield call


def failure(answers):
    with pytest.raises(grpc.RpcError) as raised:
        list(answers)
    return raised.value.code(), raised.value.details()


def test_messages_metadata_and_the_deadline_pass(upstream, call):
    messages = [b"", b"small", random.Random(0).randbytes(9 << 20)]
    metadata = (("x-text", "a b"), ("x-text", "again"), ("x-data-bin", b"\0\xff"))
    answers = call("echo", messages, timeout=100, metadata=metadata)
    assert list(answers) == messages
    assert tuple(answers.initial_metadata()) == metadata
    assert 0 < float(dict(answers.trailing_metadata())["x-left"]) <= 101


def test_both_directions_stream(upstream, call):
    requests = queue.Queue()
    answers = call("echo", iter(requests.get, None))
    for word in b"one", b"two":
        requests.put(word)
        assert next(answers) == word
    requests.put(None)
    assert list(answers) == []


@pytest.mark.parametrize("before", [[], [b"some"]], ids=["early", "late"])
def test_errors_pass(upstream, call, before):
    answers = call("fail", before)
    assert [next(answers) for _ in before] == before
    assert failure(answers) == (grpc.StatusCode.FAILED_PRECONDITION, "100% naïve")
    assert failure(call("unheard_of"))[0] == grpc.StatusCode.UNIMPLEMENTED


def test_cancellation_reaches_the_runtime(upstream, call):
    answers = call("hang", timeout=None)
    assert next(answers) == b"hanging"
    assert list(call("echo", [b"beside"])) == [b"beside"]
    answers.cancel()
    assert upstream.abandoned.get(timeout=90)


def test_many_calls_on_one_connection(upstream, call):
    calls = [call("echo", [b"%d" % number]) for number in range(150)]
    assert [list(answers) for answers in calls] == [[b"%d" % number] for number in range(150)]


def test_the_runtime_goes_and_comes_back(folder, call):
    with Upstream(folder / "up.sock"):
        answers = call("hang")
        assert next(answers) == b"hanging"
    assert failure(answers)[0] == grpc.StatusCode.UNAVAILABLE
    code, details = failure(call("echo"))
    assert (code, f"{folder}/up.sock" in details) == (grpc.StatusCode.UNAVAILABLE, True)
    with Upstream(folder / "up.sock"):
        assert list(call("echo", [b"back"])) == [b"back"]


def test_the_socket_is_private_and_has_one_owner(serve, tmp_path):
    path = tmp_path / "s.sock"
    first = serve(*flags(tmp_path), umask=0)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    argv = [*STREAMSRV, "serve", "--listen=127.0.0.1:0", f"--state-dir={tmp_path}/second"]
    second = subprocess.run([*argv, *flags(tmp_path)], capture_output=True, timeout=60)
    assert (second.returncode, b"Address already in use" in second.stderr) == (1, True)
    assert b"Traceback" not in second.stderr
    first.process.kill()
    wait_until(lambda: first.process.poll())
    assert path.is_socket()
    serve(*flags(tmp_path)).stop()
    assert not path.exists()
