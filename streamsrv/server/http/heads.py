"""Bounds on the parts of a request's head, so that no part is slow to parse.

`limits.REQUEST_HEAD` bounds the whole. Only the query may fill it, since it holds the command.
Over HTTP/2 the bound is far lower, because the libraries decode and check each byte in Python.
"""

from streamsrv.common import limits
from streamsrv.wire.transport.budget import Account

MAX_PATH = 8 * limits.KiB
MAX_FIELDS = 1000
MAX_HTTP2_HEAD = 16 * limits.KiB  # as HTTP/2 counts it: decoded, with 32 bytes more for each field
_ALWAYS_TAKEN = 96 * limits.KiB
MAX_FIELD_BYTES = 64 * limits.KiB

TOO_LARGE = f"the request head is over the limit of {limits.REQUEST_HEAD} bytes"
TOO_LARGE_FOR_HTTP2 = (
    f"the request head is over the limit of {MAX_HTTP2_HEAD} bytes for HTTP/2; use HTTP/1.1"
)
TOO_MANY_FIELDS = f"the request has more than {MAX_FIELDS} headers"
FIELDS_TOO_LARGE = f"the request's headers are over the limit of {MAX_FIELD_BYTES} bytes"
NO_ROOM = "the server's buffers are full, so it cannot take a request this large now"
PATH_TOO_LONG = f"the request's path is over the limit of {MAX_PATH} bytes"


def has_long_path(target: bytes) -> bool:
    return len(target) > MAX_PATH and target.find(b"?", 0, MAX_PATH + 1) < 0


def charge(account: Account, size: int) -> bool:
    """Charge a head of `size` bytes so far, unless it is small. False if the budget is exceeded."""
    account.set(size if size > _ALWAYS_TAKEN else 0)
    return not (account.held and account.budget) or account.budget.fits(0)
