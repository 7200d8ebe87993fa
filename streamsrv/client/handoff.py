"""Handoff: an exec that the API server admits, and whose streams go straight to the node."""

import ssl
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import trio

from streamsrv.certs.contexts import CertificateError, client_context
from streamsrv.common.errors import NoExitCode, Refused, StreamError, Unavailable
from streamsrv.common.options import HANDOFF
from streamsrv.common.values import join_address
from streamsrv.protocols import ticket
from streamsrv.protocols.remotecommand import V5, Stdio
from streamsrv.wire.remote.command import Explain, RemoteProcess, open_command
from streamsrv.wire.remote.conversation import OutputHead, converse
from streamsrv.wire.remote.http import Endpoint
from .cuts import Notice
from .podclient import MAX_REMEMBERED, SPDY_PATIENCE, PodClient

# In seconds
PATIENCE = 0.8  # for the ticket and the node's TLS handshake together
REMEMBERED = 300
_NOT_OFFERED = "the node does not offer it"


class _Status(StreamError):
    """The message of a status that has no exit code."""


class _NoHandoff(Exception):
    """Nothing has been started. If it `is_lasting`, the next attempt would fare no better."""

    def __init__(self, why: object, *, is_lasting: bool = True) -> None:
        super().__init__("its ticket cannot be read" if ticket.MARK in str(why) else why)
        self.is_lasting = is_lasting


class HandoffClient(PodClient):
    """A `PodClient` that has each exec handed off, and otherwise runs it over the usual route.

    `notice` is told when a node starts to get the usual route.
    """

    def __init__(self, *args: Any, notice: Notice, **options: Any) -> None:
        super().__init__(*args, **options)
        self._notice = notice
        self._passed_over: dict[
            str, float
        ] = {}  # until when, by node, or by pod if that is unknown

    @asynccontextmanager
    async def command(
        self,
        pod: str,
        container: str | None,
        argv: Sequence[str] | None,
        stdio: Stdio,
        explain: Explain = NoExitCode,
    ) -> AsyncIterator[RemoteProcess]:
        place = self.known(pod).node or f"{self.namespace}/{pod}"
        process = failure = None
        async with AsyncExitStack() as stack:
            if argv and not self._is_passed_over(place):
                try:
                    node = await self._ask_for_ticket(pod, container, argv, stdio)
                    process = await _redeem(stack, node, stdio, explain)
                except _NoHandoff as error:
                    failure = error
            if not process:
                usual = super().command(pod, container, argv, stdio, explain)
                process = await stack.enter_async_context(usual)
            if failure:  # only now, since a fault that both routes have says nothing of handoff
                self._note(place, failure)
            yield process

    def _is_passed_over(self, place: str) -> bool:
        return time.monotonic() < self._passed_over.get(place, 0)

    def _note(self, place: str, failure: _NoHandoff) -> None:
        if not self._is_passed_over(place):
            self._notice(f"no handoff ({failure}); going through the API server")
        if failure.is_lasting:
            if len(self._passed_over) > MAX_REMEMBERED:
                self._passed_over.clear()
            self._passed_over[place] = time.monotonic() + REMEMBERED

    async def _ask_for_ticket(
        self, pod: str, container: str | None, argv: Sequence[str], stdio: Stdio
    ) -> Endpoint:
        """It asks for the command's own streams, so that admission sees those too."""
        asking = super().command(pod, container, [HANDOFF, "--", *argv], stdio, _Status)
        try:
            async with asking as process:
                deadline = trio.current_time() + PATIENCE
                answer = await _read_answer(process, deadline)
        except Unavailable:
            raise  # the usual route would only wait as long again
        except StreamError as error:
            is_denied = isinstance(error, Refused) and error.status == 403
            raise _NoHandoff(error, is_lasting=is_denied) from None
        if isinstance(answer, _NoHandoff):
            raise answer
        return await self._node_of(answer, deadline)

    async def _node_of(self, given: ticket.Ticket, deadline: float) -> Endpoint:
        """The node gets the ticket's token, and none of the user's credentials."""
        url, api = f"https://{join_address(given.host, given.port)}", await self.api.endpoint()
        try:
            tls = client_context(ssl.DER_cert_to_PEM_cert(given.certificate).encode())
            proxy, proxy_tls = self.config.proxy_for(url), None
        except (CertificateError, ValueError) as error:
            raise _NoHandoff(error) from None
        if proxy and proxy.startswith("https:"):
            proxy_tls = api.proxy_tls or client_context()
        return Endpoint(
            url,
            tls,
            [(ticket.HEADER, given.token)],
            ticket.SERVER_NAME,
            proxy,
            proxy_tls,
            timeout=api.timeout,
            connect_timeout=max(round(deadline - trio.current_time(), 2), 0.01),
            answer_timeout=SPDY_PATIENCE,
        )


async def _read_answer(process: RemoteProcess, deadline: float) -> ticket.Ticket | _NoHandoff:
    """On a stock node an image could have a program of that name, so the output is ignored."""
    ignored = OutputHead(0)
    with trio.move_on_at(deadline):
        try:
            await converse(process, None, ignored.add, ignored.add)
        except _Status as status:
            if given := ticket.decode(message := str(status)):
                return given
            if HANDOFF not in message:
                why = message.replace("Internal error occurred: ", "")
                return _NoHandoff(why, is_lasting=False)
        return _NoHandoff(_NOT_OFFERED)
    return _NoHandoff(f"no ticket came within {PATIENCE} s")


async def _redeem(
    stack: AsyncExitStack, node: Endpoint, stdio: Stdio, explain: Explain
) -> RemoteProcess:
    """Only over SPDY does a failure show whether the command may have started."""
    opening = open_command(node, ticket.PATH, stdio, "spdy", [V5], explain=explain)
    try:
        return await stack.enter_async_context(opening)
    except (Refused, Unavailable) as error:
        raise _NoHandoff(error, is_lasting=isinstance(error, Unavailable)) from None
