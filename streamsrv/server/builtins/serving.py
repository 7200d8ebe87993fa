"""Choosing what serves a built-in command."""

from collections.abc import Awaitable, Callable

import trio

from streamsrv.server.session.attachment import Attachment, ClientStreams

from .command import BuiltinCommand
from .resumable import ResumableAttachment
from .target import JobTarget
from .verbs import RunVerb, Verb


def attachment_for(
    verb: Verb, target: JobTarget, streams: ClientStreams, nursery: trio.Nursery
) -> Callable[[], Awaitable[None]]:
    """The function that serves the session, to be run in a task that outlives its connection."""
    if isinstance(verb, RunVerb) and verb.resumable:
        return ResumableAttachment(target, verb, streams).run
    command = BuiltinCommand(target, verb, nursery)
    return Attachment(target.session, streams, command, target.settings).run
