"""What `streamsrv sessions` asks of a node.

The answer is a stream of bytes: for `watch` the output, for `replay` the recording's file, and
otherwise a line of JSON for each session. The two ends may run different releases.
"""

from typing import Literal

import msgspec

GREETING = b"streamsrv sessions\n"  # through a pod, it comes before the answer
NOT_HERE = 3  # the exit code of a node that has no session with that id


class SessionQuery(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One subcommand and its arguments. `since` is a Unix time."""

    action: Literal["list", "kill", "watch", "replay", "search"]
    id: str = ""
    user: str = ""
    pod: str = ""
    since: float = 0
    text: str = ""
