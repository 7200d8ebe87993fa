"""No message for a user holds one of Python's error numbers, class names or source lines."""

import errno
import ssl

import pytest
import trio

from streamsrv.common.errors import StreamError, describe
from streamsrv.common.tasks import background
from streamsrv.server.observe.serverledger import ServerLedger
from streamsrv.server.request import Request
from streamsrv.server.session.sessions import Sessions
from streamsrv.wire.transport.budget import Budget


def caused_by(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (OSError(errno.EMFILE, "Too many open files"), "Too many open files"),
        (OSError(errno.ENOENT, "No such file", "/a"), "/a: No such file"),
        (OSError(errno.ECONNREFUSED, "Error connecting to ('::1', 1)"), "Connection refused"),
        (caused_by(trio.BrokenResourceError("x"), OSError(errno.EPIPE, "x")), "Broken pipe"),
        (caused_by(StreamError("ours"), OSError(errno.EPIPE, "x")), "ours"),
        (ExceptionGroup("", [OSError(errno.EIO, "I/O error")]), "I/O error"),
        (trio.BrokenResourceError(), "the connection broke"),
    ],
)
def test_describe(error, text):
    assert describe(error) == text


def test_a_tls_error_is_described_in_words():
    tls = ssl.create_default_context().wrap_bio(
        peer := ssl.MemoryBIO(), ssl.MemoryBIO(), False, "x"
    )
    peer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
    with pytest.raises(ssl.SSLError) as raised:
        tls.do_handshake()
    assert describe(raised.value).replace(" ", "").isalpha()


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (OSError(errno.ENOSPC, "No space left"), "doing it: No space left"),
        (KeyError("secret"), "doing it: unexpected error; see the server's log"),
    ],
)
async def test_a_sessions_failure(error, text):
    sessions = Sessions(ServerLedger(1), Budget(2**20), idle_timeout=0)
    async with sessions.open(Request(verb="exec")) as session:
        with session.failing_on_error("doing it"):
            raise error
        assert session.outcome.message == text


async def test_an_error_that_meets_a_cancellation_is_not_wrapped():
    with pytest.raises(StreamError), trio.CancelScope() as scope:
        async with background() as nursery:
            nursery.start_soon(trio.sleep_forever)
            scope.cancel()
            raise StreamError
