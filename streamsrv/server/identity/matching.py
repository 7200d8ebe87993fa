"""Deciding whose note a session has. No I/O.

Every session of a pod comes to one node, so only that node can tell which notes are spent. The
rule is that each request which may still arrive has its note in the pool. So the user of a session
is among the pool's, and has a name only if that is the same in all of them.
"""

from typing import NamedTuple

from streamsrv.server.request import User
from .notes import FRESH, LIFETIME, Cursor, Note

_MAX_NOTES = 1000  # past this, a pool names nobody
_MAX_USERS = 32


class _Pooled(NamedTuple):
    """A note, and when it was taken, by this node's clock."""

    time: float
    note: Note


class NotePool:
    """The notes of one key that may not have had their session yet. `Identities` owns it.

    Notes from before `since` may have been spent without this pool's knowledge.
    """

    def __init__(self, since: float) -> None:
        self.cursor = Cursor()
        self._notes: list[_Pooled] = []
        self._spent = 0  # at least so many of them have had their session; nobody knows which
        self._since = self._last_session = since

    def __bool__(self) -> bool:
        return bool(self._notes)

    def add(self, now: float, asked: Cursor, replica: str, notes: list[Note]) -> bool:
        """Take an answer's notes. False if it lacks some, as the pool has changed its replica."""
        if replica != self.cursor.replica:
            if replica == asked.replica:
                return False
            self._notes, self._spent, self._since = [], 0, self._last_session
            self.cursor = Cursor(replica)
        if new := [note for note in notes if note.serial > self.cursor.serial]:
            self._notes += [_Pooled(now - note.age, note) for note in new]
            self.cursor = Cursor(replica, new[-1].serial)
        kept = [each for each in self._notes if now - each.time < self._lifetime(each)]
        # What has expired is taken to be spent, which leaves the most notes open.
        self._spent = max(0, self._spent - (len(self._notes) - len(kept)))
        self._notes = kept
        return True

    def miss(self, now: float) -> None:
        """A session has come that may have had a note, or may not."""
        self._since = self._last_session = now

    def take(self, now: float, container: str) -> list[User]:
        """The users of whom one has asked for the session that has come. Empty if none is known."""
        if not (users := self._users(now, container)):
            self.miss(now)
            return []
        self._last_session = now
        self._spent += 1
        if len(users) == 1 or self._spent == len(self._notes):
            self._notes, self._spent = self._notes[self._spent :], 0
        return users

    def _users(self, now: float, container: str) -> list[User]:
        notes, users = self._notes, []
        if len(notes) <= _MAX_NOTES and any(self._is_likely(n, now, container) for n in notes):
            for _, note in notes:
                if note.user not in users:
                    users.append(note.user)
                if len(users) > _MAX_USERS:
                    return []
        return users

    def _is_likely(self, pooled: _Pooled, now: float, container: str) -> bool:
        """Any other note is more likely that of a request which was denied, or has been served."""
        is_fresh = pooled.time > max(self._since, now - FRESH)
        return is_fresh and pooled.note.container in ("", container)

    def _lifetime(self, pooled: _Pooled) -> float:
        return LIFETIME if pooled.time > self._since else FRESH


def match(now: float, own: NotePool, proxied: NotePool, container: str) -> list[User]:
    """A note of `nodes/proxy` could belong to any session of its pod, so it leaves all unknown."""
    if not proxied:
        return own.take(now, container)
    if own:
        own.miss(now)
        proxied.miss(now)
    else:
        proxied.take(now, container)
    return []
