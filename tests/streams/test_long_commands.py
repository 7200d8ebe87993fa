"""A command may be as long as on a stock node, whose Go servers take a request head of 1 MiB."""

import hashlib

import pytest

from streamsrv import StreamError
from streamsrv.sync import Client
from .targets import ONCE, on

DIGEST = ["sh", "-c", 'echo "$@" | md5sum', "sh"]
LONG_WORDS = [letter * 104_000 for letter in "abcdefghij"]
MANY_WORDS = ["a"] * 100_000


def digest(words):
    return hashlib.md5(" ".join(words).encode() + b"\n").hexdigest() + "  -\n"


@on({"process", "cri", "stream", "gvisor", "under-kubelet"})
@pytest.mark.sampled
def test_the_longest_commands_run(target):
    for words in LONG_WORDS, MANY_WORDS:
        assert target.kubectl.output("exec", "sleeper", "--", *DIGEST, *words) == digest(words)


@on({"cri"}, ONCE)
def test_a_long_command_as_a_job_is_audited_whole(target, tmp_path):
    target.configure(f"--audit-log={tmp_path}/audit")
    job = ["streamsrv:run", "--job=long", "--", *DIGEST, *LONG_WORDS]
    assert target.kubectl.output("exec", "sleeper", "--", *job) == digest(LONG_WORDS)
    assert LONG_WORDS[-1] in (tmp_path / "audit").read_text()


@on({"process"})
def test_a_longer_one_is_refused_in_words(target):
    done = target.run("true", *LONG_WORDS, "x" * 20_000)
    assert done.returncode == 1
    assert b"the request head is over the limit" in done.stderr


@on({"process", "cri", "crun", "under-kubelet"}, ONCE)
@pytest.mark.parametrize("transport", ["websocket", "spdy"])
def test_the_kernels_limit_is_named(target, transport):
    """kubectl cannot be given a word of over 128 KiB, for the same reason."""
    try:
        result = Client(target.kubeconfig, transport=transport).run(
            "sleeper", ["ls", "x" * 140_000]
        )
    except StreamError as error:
        told = str(error)
    else:
        assert result.exit_code != 0
        told = result.stderr.decode()
    assert "argument list too long" in told.lower()
