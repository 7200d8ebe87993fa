"""How a check fails or is skipped, and how a value is shown in its report."""

_MAX_SHOWN = 100


class Failure(Exception):
    """The peer did not do what the check expects."""

    def __init__(self, expected: str, seen: str) -> None:
        super().__init__(f"expected {expected}; saw {seen}")
        self.expected = expected
        self.seen = seen


class Skip(Exception):
    """The peer declines a feature that the check needs, or the pod is unsuitable for it."""


def show(value: object) -> str:
    """Format a value for a report: truncated, and with control characters escaped."""
    if isinstance(value, bytes | bytearray):
        more = f"... ({len(value)} bytes)" if len(value) > _MAX_SHOWN else ""
        return repr(bytes(value[:_MAX_SHOWN]))[1:] + more
    text = repr(value)
    return text if len(text) <= 3 * _MAX_SHOWN else f"{text[: 3 * _MAX_SHOWN]}..."


def require(holds: object, expected: str, seen: str) -> None:
    if not holds:
        raise Failure(expected, seen)


def expect(what: str, seen: object, expected: object) -> None:
    """Fail unless `seen` equals `expected`. Long byte strings are reported by their lengths."""
    if seen == expected:
        return
    if isinstance(seen, bytes | bytearray) and isinstance(expected, bytes):
        if len(expected) > _MAX_SHOWN:
            how = "cut short" if expected.startswith(seen) else "altered"
            raise Failure(f"{what} of {len(expected)} bytes", f"{len(seen)} bytes, {how}")
    raise Failure(f"{what} {show(expected)}", show(seen))
