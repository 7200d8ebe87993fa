"""The two ways in which a peer's bytes can be unacceptable."""


class ProtocolError(Exception):
    """The peer broke the protocol."""


class LimitExceeded(ProtocolError):
    """The peer went past one of our stated limits."""
