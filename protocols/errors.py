"""The errors that parsers raise for a peer's input."""


class ProtocolError(Exception):
    """The peer broke the protocol."""


class LimitExceeded(ProtocolError):
    """The peer exceeded one of the limits in docs/security.md."""
