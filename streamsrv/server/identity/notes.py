"""What the webhook remembers of each request, and what a node asks it. No I/O.

A replica of the webhook and a node may run different releases, so a new field needs a default.
"""

import hashlib
import json
import re
import secrets
import zlib
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from streamsrv.common import limits
from streamsrv.server.request import User

# In seconds. A request nearly always reaches its node while its note is `FRESH`. It surely does
# within `LIFETIME`, since another webhook may hold it up for 30 s at most.
FRESH = 10
LIFETIME = 40
QUESTION_PATH = "/notes"
MAX_BYTES = 32 * limits.MiB
_OVERHEAD = 1024  # what Python needs for a note, besides its user's JSON
_DOUBT_SLOTS = 4096
_NOT_UTF8 = re.compile("[\ud800-\udfff]")


class Note(msgspec.Struct, frozen=True):
    """One request that the API server has shown to the webhook, `age` seconds ago."""

    serial: int
    age: float
    user: User
    container: str  # empty if the request has left the choice to the API server


class Cursor(msgspec.Struct, frozen=True):
    """The last note that a node has had, from one run of one replica."""

    replica: str = ""
    serial: int = 0


class Question(msgspec.Struct, frozen=True):
    """Asks for the notes after each key's cursor. Asking changes nothing in the webhook."""

    namespace: str
    cursors: dict[str, Cursor]


class Answer(msgspec.Struct, frozen=True):
    """Unless it `is_complete`, a request that is on its way to the node may have no note."""

    replica: str
    is_complete: bool
    notes: dict[str, list[Note]]


def request_key(
    verb: str, namespace: str, pod: str, command: Sequence[str] = (), stdin: bool = False
) -> str:
    """A digest of what reaches the node just as admission saw it.

    The container, the terminal and stderr are left out: the API server or the kubelet may set them.
    """
    words = json.dumps([verb, namespace, pod, command, stdin], ensure_ascii=False)
    # Go's JSON has U+FFFD for each byte that is not UTF-8.
    return hashlib.sha256(_NOT_UTF8.sub("\ufffd", words).encode()).hexdigest()


def proxy_key(namespace: str, pod: str) -> str:
    """The key of a session through `nodes/proxy`, of which admission sees only the path."""
    return request_key("proxy", namespace, pod)


class _Kept(NamedTuple):
    """A note in the store. Its user is JSON, whose size is known."""

    serial: int
    time: float
    key: str
    namespace: str
    user: bytes
    container: str

    @property
    def size(self) -> int:
        return _OVERHEAD + len(self.user) + len(self.container)


class NoteStore:
    """The notes of one replica, within `MAX_BYTES`. The webhook owns it.

    A namespace may take half of what the others leave. Past that its notes are dropped, and its
    answers are incomplete, so a flood costs only its own namespace the names.
    """

    def __init__(self) -> None:
        self._replica = secrets.token_hex(8)
        self._serial = 0
        self._all: deque[_Kept] = deque()
        self._by_key: dict[str, deque[_Kept]] = {}
        self._sizes: Counter[str] = Counter()
        self.size = 0
        self._doubt_ends = -float("inf")
        self._slot_doubt_ends: dict[int, float] = {}

    def add(self, now: float, namespace: str, key: str, user: User, container: str) -> None:
        self._expire(now)
        self._serial += 1
        kept = _Kept(self._serial, now, key, namespace, msgspec.json.encode(user), container)
        own = self._sizes[namespace]
        if 2 * (own + kept.size) > MAX_BYTES - (self.size - own):
            self._slot_doubt_ends[_slot(namespace)] = now + FRESH
            return
        self._all.append(kept)
        self._by_key.setdefault(key, deque()).append(kept)
        self._sizes[namespace] += kept.size
        self.size += kept.size

    def doubt(self, now: float) -> None:
        """A request may have been admitted just now, without a note."""
        self._doubt_ends = now + FRESH

    def answer(self, now: float, question: Question) -> Answer:
        self._expire(now)
        slot_doubt_ends = self._slot_doubt_ends.get(_slot(question.namespace), self._doubt_ends)
        if now < max(self._doubt_ends, slot_doubt_ends):
            return Answer(self._replica, False, {})
        notes = {key: self._after(now, key, cursor) for key, cursor in question.cursors.items()}
        return Answer(self._replica, True, notes)

    def _after(self, now: float, key: str, cursor: Cursor) -> list[Note]:
        notes, last = [], cursor.serial if cursor.replica == self._replica else 0
        for kept in reversed(self._by_key.get(key, ())):
            if kept.serial <= last:
                break
            user = msgspec.json.decode(kept.user, type=User)
            notes.append(Note(kept.serial, now - kept.time, user, kept.container))
        return notes[::-1]

    def _expire(self, now: float) -> None:
        while self._all and self._all[0].time < now - LIFETIME:
            kept = self._all.popleft()
            self._by_key[kept.key].popleft()
            if not self._by_key[kept.key]:
                del self._by_key[kept.key]
            self.size -= kept.size
            self._sizes[kept.namespace] -= kept.size
            if not self._sizes[kept.namespace]:
                del self._sizes[kept.namespace]


def _slot(namespace: str) -> int:
    return zlib.crc32(namespace.encode()) % _DOUBT_SLOTS
