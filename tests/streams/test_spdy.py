"""Exec over SPDY, frame by frame."""

import json

import pytest

from .spdy import PING, VERSION, Spdy, upgrade
from .targets import DIRECT, MAIN, ONCE, on
from .wire import DIALECTS, V4, V5, command_path, exit_code

V1, V2, V3 = "channel.k8s.io", "v2.channel.k8s.io", "v3.channel.k8s.io"
VERSIONS = [None, V1, V2, V3, V4, V5]


def start(target, version, script, streams="stdout", dialect="kubelet"):
    path = command_path("sh", "-c", script, streams=streams, dialect=dialect)
    link = upgrade(target, path, *filter(None, [version]))
    assert (link.status, link.headers["Upgrade"]) == (101, "SPDY/3.1")
    assert link.headers[VERSION] == version
    return Spdy(link)


@on(DIRECT, ONCE)
@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("version", VERSIONS)
def test_each_version(target, version, dialect):
    for code in (0, 3):
        script = f"cat; echo err >&2; exit {code}"
        spdy = start(target, version, script, "stdin stdout stderr", dialect)
        error, stdin, stdout, stderr = map(spdy.open, ["error", "stdin", "stdout", "stderr"])
        spdy.write(stdin, b"in", fin=True)
        spdy.wait(lambda: spdy.finished)  # noqa: B023
        status = bytes(spdy.data[error])  # before any stream ends, or a v1 client would miss it
        spdy.wait_for_goaway()
        assert (spdy.data[stdout], spdy.data[stderr]) == (b"in", b"err\n")
        if version in (V4, V5):
            assert exit_code(status) == code
        elif code:
            assert status.startswith(b"command terminated with non-zero exit code")
        else:
            assert status == b""


@on(MAIN, ONCE)
@pytest.mark.parametrize("version", VERSIONS)
def test_a_terminal_has_no_stderr_and_resizes_from_v3_on(target, version):
    spdy = start(target, version, "stty size; echo err >&2", "stdout stderr tty")
    _, stdout = map(spdy.open, ["error", "stdout"])
    if resizes := version in (V3, V4, V5):
        spdy.write(spdy.open("resize"), b'{"Width":132,"Height":40}\n')
    output = spdy.read_to_end(stdout)
    assert output.endswith(b"err\r\n")
    assert output.startswith(b"40 132\r\n") == resizes


def test_sizes_may_be_split_and_joined_and_bad_ones_end_only_resizing(target):
    script = "until [ \"$(stty size)\" = '3 4' ]; do sleep 0.05; done; echo sized; read x; exit 9"
    spdy = start(target, V4, script, "stdin stdout tty")
    error, stdin, stdout, resize = map(spdy.open, ["error", "stdin", "stdout", "resize"])
    for piece in (b'{"width":1,"height":2}{"WID', b'TH":4,"Hei', b'ght":3}'):
        spdy.write(resize, piece)
    spdy.wait(lambda: b"sized" in spdy.data[stdout])
    spdy.write(resize, b"nonsense")
    spdy.write(stdin, b"\n")
    assert exit_code(spdy.read_to_end(error)) == 9


def test_streams_may_come_in_any_order_among_unknown_and_repeated_ones(target):
    spdy = start(target, V4, "echo hi", "stdout stderr")
    stdout, _, again, _, error = map(spdy.open, ["stdout", "novel", "stdout", "stderr", "error"])
    spdy.wait_for_goaway()
    assert (spdy.data[stdout], spdy.data[again]) == (b"hi\n", b"")
    assert exit_code(spdy.data[error]) == 0


def test_a_reset_of_stdin_is_eof_and_not_the_end(target):
    spdy = start(target, V4, "cat; echo after", "stdin stdout")
    _, stdin, stdout = map(spdy.open, ["error", "stdin", "stdout"])
    spdy.write(stdin, b"before ")
    spdy.reset(stdin)
    assert spdy.read_to_end(stdout) == b"before after\n"


def test_frames_that_come_with_the_request_are_not_lost(target):
    ping = bytes.fromhex("80030006 00000004 00000007")
    spdy = Spdy(upgrade(target, command_path("true"), V4, method="GET", early=ping))
    spdy.wait(lambda: spdy.pings)
    assert spdy.pings == [7]


def test_the_server_pings_with_even_ids_and_echoes_only_odd_ones(target):
    spdy = start(target, V4, "true")
    for number in (1000, 1001):
        spdy.control(PING, number.to_bytes(4))
    spdy.wait(lambda: {1001, 2} <= set(spdy.pings))
    assert 1000 not in spdy.pings


def test_each_version_gives_up_on_missing_streams(target, tmp_path):
    target.configure("--stream-creation-timeout=2s")
    why = "timed out waiting for client to create streams"
    sessions = {}
    for version in VERSIONS:
        spdy = sessions[version] = start(target, version, f"touch {tmp_path}/ran", "stdout stderr")
        assert [spdy.open("error"), spdy.open("stdout")] == [1, 3]
    start(target, V4, "true").wait_for_goaway()  # with no stream at all
    for version, spdy in sessions.items():
        spdy.wait_for_goaway()
        told = spdy.data[1].decode()
        assert (json.loads(told)["message"] if version in (V4, V5) else told).endswith(why)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("offers", "chosen"),
    [([V2, V5], V2), (["v9.channel.k8s.io", V4], V4), ([f"x, {V3} ,{V4}"], V3)],
)
def test_the_order_of_the_client_decides(target, offers, chosen):
    assert upgrade(target, command_path("true"), *offers).headers[VERSION] == chosen


def test_no_version_in_common(target):
    answer = upgrade(target, command_path("true"), "a", "b")
    accepted = answer.headers.get_all("X-Accepted-Stream-Protocol-Versions")
    assert (answer.status, accepted) == (403, [V5, V4, V3, V2, V1])
    assert answer.body.decode() == (
        "unable to upgrade: unable to negotiate protocol: "
        f"client supports [a b], server accepts [{' '.join(accepted)}]"
    )


def test_an_empty_version_header(target):
    assert upgrade(target, command_path("true"), "").status == 400
