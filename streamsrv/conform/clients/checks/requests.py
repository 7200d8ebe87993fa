"""What a client asks for, and what it makes of a refusal."""

import base64

from streamsrv.conform.assertions import expect, require, show
from streamsrv.conform.check import ONCE, REQUIRED, ROBUST, Family
from streamsrv.conform.clients.server import status_body
from streamsrv.conform.clients.trial import Trial
from streamsrv.protocols import spdy
from streamsrv.protocols.remotecommand import V4, V4_BASE64, V5, Stream

request = Family[Trial]("request", ONCE)
refusal = Family[Trial]("refusal", ONCE)

_ROUND_TRIP = "spdy.SpdyRoundTripper.NewConnection"


async def _refuse_all(trial: Trial, status: int, body: bytes) -> None:
    """A client may try each of its transports."""
    await (await trial.request()).refuse(status, body)
    while again := await trial.next_request():
        await again.refuse(status, body)


@request(REQUIRED, "server.getExecRequestParams")
async def arguments(trial: Trial) -> None:
    """Arguments are sent in order and unchanged: empty ones, repeats, spaces, quotes, UTF-8."""
    words = ["b", "", "a", "a", "two words", "1+1", "a,b", "&x=%41;#", "'\"$HOME*", "é\n漢", "-x"]
    expect("the command", (await trial.request(argv=words)).argv, words)


@request(REQUIRED, "remotecommand.NewOptions")
async def streams(trial: Trial) -> None:
    """With pipes for its own streams, the client asks for stdout and stderr, and no terminal."""
    stdio = (await trial.request()).stdio
    expect("stdout, stderr and tty", (stdio.stdout, stdio.stderr, stdio.tty), (True, True, False))


@request(REQUIRED, "RFC 6455 section 4.1; spdy.SpdyRoundTripper.RoundTrip")
async def upgrade(trial: Trial) -> None:
    """The request is a well-formed upgrade to WebSocket or SPDY."""
    asked = await trial.request()
    connection = asked.header("connection")
    require("upgrade" in connection.lower(), "Connection: Upgrade", show(connection))
    if asked.transport == "spdy":
        expect("Upgrade", asked.header("upgrade").upper(), spdy.UPGRADE)
    else:
        key = base64.b64decode(asked.header("sec-websocket-key"))
        seen = asked.method, asked.header("sec-websocket-version"), len(key)
        expect("the method, version and length of the key", seen, ("GET", "13", 16))


@request(REQUIRED, "transport.bearerAuthRoundTripper.RoundTrip")
async def credentials(trial: Trial) -> None:
    """The upgrade carries the kubeconfig's token."""
    asked, token = await trial.request(), trial.server.token
    as_protocol = base64.urlsafe_b64encode(token.encode()).decode().rstrip("=")
    in_header = asked.header("authorization").split()[-1:] == [token]
    require(in_header or as_protocol in "".join(asked.offer), "the token", "a request without it")


@request(REQUIRED, "RFC 9110 section 4.3.4; transport.TLSConfigFor")
async def untrusted_server(trial: Trial) -> None:
    """A server whose certificate is not from the kubeconfig's CA is sent no request."""
    await trial.start(trusted=False)
    await trial.fails()
    expect("a count of requests of", trial.server.requests_seen, 0)


@request(ROBUST)
async def offers_exit_codes(trial: Trial) -> None:
    """The client's first choice is v4 or later, since older versions carry no exit code."""
    asked = await trial.request()
    require(asked.choose() in (V5, V4, V4_BASE64), "v5 or v4 first", show(asked.offer))


@refusal(REQUIRED, _ROUND_TRIP)
async def forbidden(trial: Trial) -> None:
    """A 403 is a failure."""
    await _refuse_all(trial, 403, status_body(403, "Forbidden", "not yours"))
    await trial.fails()


@refusal(ROBUST)
async def reason_shown(trial: Trial) -> None:
    """The message in a refusal's Status reaches the user."""
    await _refuse_all(trial, 400, status_body(400, "BadRequest", "container main is asleep"))
    await trial.fails(b"container main is asleep")


@refusal(REQUIRED, _ROUND_TRIP)
async def proxy_page(trial: Trial) -> None:
    """A proxy's error page is a failure, and is not taken for the command's output."""
    await _refuse_all(trial, 502, b"<html>Bad Gateway</html>")
    await trial.fails()
    expect("stdout", trial.stdout, b"")


@refusal(REQUIRED, f"RFC 6455 section 4.1; {_ROUND_TRIP}")
async def no_upgrade(trial: Trial) -> None:
    """A 200 in place of the upgrade is a failure."""
    await _refuse_all(trial, 200, b"ok")
    await trial.fails()


@refusal(REQUIRED, "exec.ExecOptions.Run")
async def missing_pod(trial: Trial) -> None:
    """A pod that does not exist is a failure."""
    trial.server.has_pod = False
    await trial.start()
    await trial.fails()


@refusal(ROBUST)
async def wrong_accept_key(trial: Trial) -> None:
    """A WebSocket whose Sec-WebSocket-Accept is for another key is not used."""
    asked = await trial.request_over("websocket")
    command = await asked.accept(key="another")
    await command.open()
    command.send(b"from a cache")
    command.connection.send_whole(Stream.ERROR, command.status(0))
    command.connection.send_close()
    await trial.count_repeats()
    expect("stdout", trial.stdout, b"")
