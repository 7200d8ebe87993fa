"""What each step of serving HTTP takes from a `Share`, in rough milliseconds of CPU."""

from streamsrv.common import limits

HANDSHAKE_STEP = 0.7  # a signature, or the check of a certificate
REQUEST = 0.7  # routing and answering it too
FRAME = 0.04  # one read, or one HTTP/2 frame
CHUNKED_READ = 0.7  # a few hundred bytes, which may be dozens of chunks
FIELD = 0.005
WAKING_A_STREAM = 0.01
HPACK_BYTE = 0.5 / limits.KiB  # decoding one byte of a header block


def of_read(size: int) -> float:
    return FRAME + size / limits.MiB


def of_request(target: bytes, fields: int, size: int) -> float:
    """`size` is that of the other fields, which are dearer than the target."""
    return REQUEST + FIELD * fields + target.count(b"&") / 500 + (len(target) + 4 * size) / 20_000
