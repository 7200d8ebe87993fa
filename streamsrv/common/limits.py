"""Bounds on the memory and time that a peer can take. A wire format's are beside its parser."""

import time

from streamsrv.protocols.errors import LimitExceeded

KiB = 1024
MiB = 1024 * KiB

REQUEST_HEAD = 1 * MiB + 4 * KiB  # as in the API server and the kubelet. It holds the command
REQUEST_BODY = 64 * KiB
COMMAND = 2 * MiB  # what Linux takes by default. Only a call on the CRI socket can carry more
RUN_OUTPUT = 16 * MiB
UNAUTHENTICATED_CONNECTIONS = 1024
SPDY_STREAMS = 4096
HTTP2_STREAMS = 250
HTTP2_WINDOW = 256 * KiB  # at first; it grows for a consumer that keeps up
WATCH_HISTORY = 1000

FRAME_HEAD = 32  # room for a frame's header, so that the frame needs no extra TLS record
FRAME = 256 * KiB - FRAME_HEAD  # the most of a command's input or output that we put in a frame
CHANNEL_BUFFER = 256 * KiB  # received, and not yet taken by its consumer
CONNECTION_BUFFER = 16 * MiB  # the same, for all the channels of a connection
SEND_BACKLOG = 1 * MiB  # with more than this unsent, the server stops reading from that peer

# In the units of `protocols.work`
TURN_WORK = 256  # for all connections together, in one turn of the event loop: about 1 ms
LEAST_WORK = 16  # for one connection, when others have spent that

RECORDING_THREADS = 8

# In seconds
HANDSHAKE_TIMEOUT = 10
REQUEST_TIMEOUT = 10
UNAUTHENTICATED_TIMEOUT = 60
KEEP_ALIVE_TIMEOUT = 90
RESPONSE_TIMEOUT = 30
PING_INTERVAL = 5
DEAD_PEER_TIMEOUT = 60
CLOSE_TIMEOUT = 60
ATTACH_STALL_TIMEOUT = 5
RECORDING_TIMEOUT = 30
RENEWAL_INTERVAL = 6 * 3600

RATE_EVENTS = 1000
RATE_WINDOW = 10


class Rate:
    """Limits frames that cost work and carry no data, such as pings. A connection owns it.

    Call `count` for each frame. It raises `LimitExceeded` when they come too fast.
    """

    def __init__(self, what: str) -> None:
        self._what = what
        self._window_end = 0.0
        self._count = 0

    def count(self) -> None:
        if (now := time.monotonic()) > self._window_end:
            self._window_end, self._count = now + RATE_WINDOW, 0
        self._count += 1
        if self._count > RATE_EVENTS:
            raise LimitExceeded(f"more than {RATE_EVENTS} {self._what} in {RATE_WINDOW} s")
