"""What a held shell runs in the container, and how a command is written to it. No I/O.

The shell first reads a marker, which is in no process's arguments or variables, and prints it.
Then, for each command:

    stdin    the password; each word; a dot; and if it has input, chunks that follow their sizes
    stdout   its pid, or why it cannot start; its output; the marker
    stderr   its errors; the marker; its exit code; the marker

Each command has a session of its own, and pipes of its own that a `cat` empties. So it has ended,
as an exec has, once it has exited and nothing holds its output open. All of that is set up before
the command is known, while the last one's result is on its way.
"""

import os
import re
from collections.abc import Sequence

from streamsrv.common.errors import ConfigError
from streamsrv.wire.remote.wrapper import PREPARE

LACKS_TOOLS = 127

# Variables have a prefix, since they would replace the container's own of the same name.
# Descriptor 9 is left alone, since it leads to the toolbox.
_LOOP = r"""
for ss_tool in cat dd; do
    command -v $ss_tool >/dev/null || { echo "the container has no $ss_tool" >&2; exit 127; }
done
ss_lead=setsid
if ! command -v setsid >/dev/null; then
    [ "$BASH_VERSION" ] || { echo "the container has neither setsid nor bash as sh" >&2; exit 127; }
    ss_lead=
fi
dd iflag=fullblock count=0 </dev/null 2>/dev/null ||
    { echo "the container's dd has no iflag=fullblock" >&2; exit 127; }
read -r ss_marker || exit
exec 7>&1 8>&2 2>/dev/null
printf %s $ss_marker
while :; do
    ss_code=$({ { {
        [ "$ss_lead" ] || set -m
        $ss_lead sh -c "$1" sh "$2" 6>&1 >&3 3>&- 4>&- 7>&- 8>&-
        echo $? >&4
    } | cat >&8; } 3>&1 | {
        IFS= read -r ss_pid || exit
        printf '%s\n' "$ss_pid"
        trap : HUP
        cat || { kill -HUP "-$ss_pid"; exit 1; }
    } >&7; } 4>&1) || exit 0
    printf %s $ss_marker
    printf %s $ss_marker$ss_code$ss_marker >&8
done
"""

# Without the password, this is what is left of the input of a command that was killed.
# Cut input must not look like its end, so the feeder kills the command before its pipe closes.
# dd reads a whole chunk before it writes, and so keeps its place even if the command has gone.
_COMMAND = (
    r"""
read -r ss_password ss_has_input || exit
[ "$ss_password" = "$1" ] || { cat >/dev/null; exit; }
set --
while IFS= read -r ss_word || exit; [ "$ss_word" != . ]; do
    case $ss_word in
    =*) set -- "$@" "${ss_word#=}" ;;
    *) ss_word=$(printf %b "$ss_word.") && set -- "$@" "${ss_word%.}" || exit ;;
    esac
done
"""
    + PREPARE
    + r"""
[ "$ss_has_input" ] || exec "$@" </dev/null 2>&6 6>&-
trap : HUP INT TERM
{
    trap '' HUP INT TERM PIPE
    while read -r ss_size || kill -KILL 0; [ "$ss_size" != 0 ]; do
        dd bs="$ss_size" count=1 iflag=fullblock
    done
} | exec "$@" 2>&6 6>&-
"""
)

_PLAIN = re.compile(rb"[ -~]*")
_ESCAPED = re.compile(rb"[^ -<>-\[\]-~]")  # also = and the backslash


def shell_command(password: str) -> list[str]:
    return ["sh", "-c", _LOOP, "sh", _COMMAND, password]


def encode_request(password: str, words: Sequence[str], *, has_input: bool) -> bytes:
    """Each word is one line of ASCII, since shells differ in what `read` makes of other bytes."""
    lines = [f"{password} {'yes' * has_input}".encode()]
    for word in map(os.fsencode, words):
        if b"\0" in word:
            raise ConfigError("a command's words and variables cannot have a NUL in them")
        if _PLAIN.fullmatch(word):
            lines.append(b"=" + word)
        else:
            lines.append(_ESCAPED.sub(lambda found: b"\\0%03o" % found[0][0], word))
    return b"\n".join([*lines, b".", b""])


def encode_chunk(data: bytes | bytearray | memoryview) -> bytes:
    """An empty one ends the input."""
    return b"%d\n" % len(data) + data
