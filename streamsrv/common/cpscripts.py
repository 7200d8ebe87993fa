"""The shell scripts that our client's `cp` runs in a container.

The server knows them too, so that its audit log can name one instead of spelling it out.
"""

# An upload's script takes the target, the source's name and a name for the staging folder as its
# first arguments. That name ends in `-N`, for the number of the attempt. A script builds `copy` in
# the staging folder, checks that all of it has arrived, renames it into place, and prints `placed`.
# Through a kubelet, a lost connection looks like the end of stdin, so the input itself must prove
# that it is whole.
_STAGE = r"""
target=$1 name=$2 stage=$3; shift 3
fail() { printf '%s\n' "$1" >&2; exit 1; }
need() {
    for tool do command -v "$tool" >/dev/null || fail "the container has no $tool, which cp needs"
    done
}
make_stage() {
    if [ -d "$target" ]; then folder=$target; else folder=${target%/*}/; fi
    [ -d "$folder" ] || fail "there is no folder $folder"
    stage=${folder%/}/$stage
    for earlier in "${stage%-*}"-*; do  # once renamed, an attempt that still runs can place nothing
        [ -d "$earlier" ] && mv "$earlier" "$earlier.old" && rm -rf "$earlier.old"
    done 2>/dev/null
    trap 'trap "" HUP INT TERM PIPE; rm -rf "$stage"' EXIT
    trap 'exit 1' HUP INT TERM PIPE
    (umask 077 && mkdir "$stage") || exit
}
"""

# A process takes far longer to start than a rename takes, so `mv` is given many files at a time.
# Every conflict is found before the first rename, and from then on a disconnect stops nothing.
_PLACE = r"""
exists() { [ -e "$1" ] || [ -L "$1" ]; }
merges() { [ -d "$1" ] && [ ! -L "$1" ] && [ -d "$2" ]; }
check() {
    if merges "$1" "$2"; then
        for child in "$1"/* "$1"/.[!.]* "$1"/..?*; do
            if exists "$child"; then check "$child" "$2/${child##*/}"; fi
        done
    elif [ -d "$1" ] && [ ! -L "$1" ] && exists "$2"; then
        fail "$2 exists and is not a folder"
    elif [ -e "$2" ] && [ ! -f "$2" ] && [ ! -L "$2" ]; then
        fail "$2 exists and is not a file"
    elif [ ! -w "${2%/*}/" ] && [ "${2%/*}/" != "$writable" ]; then
        writable=${2%/*}/  # busybox's test knows nothing of ACLs
        mkdir "$writable${stage##*/}" 2>/dev/null || fail "cannot write in $writable"
        rm -r "$writable${stage##*/}"
    fi
}
adopt() {  # as if made in a set-gid folder of this group: tar has set groups and modes of its own
    wanted=$1; shift
    chgrp -hR "$wanted" "$@" 2>/dev/null || echo "cannot give the copy its folder's group" >&2
    find "$@" -type d -exec chmod g+s {} + 2>/dev/null
}
move() {
    if [ -g "$to" ] && own=$(stat -L -c %g "$to") && [ "$own" != "$group" ]; then
        adopt "$own" "$@"
    fi
    mv -f "$@" "$to/" || fail "the target has only a part of the copy"
}
move_entries() {
    from=$1 to=$2; shift 2
    for child in "$from"/* "$from"/.[!.]* "$from"/..?*; do
        if exists "$child" && ! merges "$child" "$to/${child##*/}"; then set -- "$@" "$child"; fi
        if [ $# = 200 ]; then move "$@"; set --; fi
    done
    if [ $# != 0 ]; then move "$@"; fi
}
merge() {
    move_entries "$1" "$2"
    for child in "$1"/* "$1"/.[!.]* "$1"/..?*; do
        if [ -d "$child" ]; then merge "$child" "$2/${child##*/}"; fi
    done
}
group= writable=
if [ -d "$target" ] && [ ! -d "$stage/copy" ]; then fail "$target exists and is not a file"; fi
check "$stage/copy" "$target"
if [ -g "$folder" ] && group=$(stat -L -c %g "$folder"); then adopt "$group" "$stage/copy"; fi
trap '' HUP INT TERM PIPE
if [ -d "$target" ]; then merge "$stage/copy" "$target"; else mv -f "$stage/copy" "$target" || exit
fi
echo placed
"""

# Its further arguments are for tar. `packing.Packer` describes the archive.
_EXTRACT = r"""
need tar
if [ -d "$target" ]; then target=${target%/}/$name; fi
make_stage
tar -xmf - -C "$stage" "$@" || exit
[ -e "$stage/whole" ] || fail "the archive was cut short"
for note in "$stage"/spoilt-*; do
    [ -e "$note" ] || break
    spoilt=$(cat "$note" && echo .) && rm -f "$stage/${spoilt%.}" || exit
done
"""

# Its input is the file and then a marker, which is also its one further argument. Stdin has no
# mode or owner to give, so a file that is replaced keeps its own.
_RECEIVE = r"""
need cat tail stat truncate
case $target in */) false ;; *) [ ! -d "$target" ] ;; esac ||
    fail "$target is a folder; name the file that stdin is to become"
make_stage
cat >"$stage/copy" || exit
[ "$(tail -c ${#1} "$stage/copy")" = "$1" ] || fail "the input was cut short"
size=$(stat -c %s "$stage/copy") && truncate -s $((size - ${#1})) "$stage/copy" || exit
if [ -f "$target" ]; then
    chown "$(stat -L -c %u:%g "$target")" "$stage/copy" 2>/dev/null
    chmod "$(stat -L -c %a "$target")" "$stage/copy" || exit
fi
"""

# When containerd loses its client, it kills the command's first process. A subshell can clean up.
FROM_ARCHIVE = f"({_STAGE}{_EXTRACT}{_PLACE}); exit"
FROM_STREAM = f"({_STAGE}{_RECEIVE}{_PLACE}); exit"

# The other scripts' output is a series of sections, each followed by a marker, so that a cut shows
# even if the session's status does not. The marker is a random word twice: /proc has it once.
_PRELUDE = r"""
marker=$1$1
end() { printf %s "$marker"; }
for tool in head stat; do
    command -v $tool >/dev/null || { echo "the container has no $tool" >&2; exit 127; }
done
cd -P "$2" || exit
shift 2
end
"""
SURVEY = _PRELUDE + r"""
date +%s; end
find "$1" -type f -exec stat -c '%s %Y %n//' {} + 2>/dev/null; end
find "$1" -type f -size 0c -exec cat {} + 2>&1 | head -c 1; end
"""  # fmt: skip
DIGEST = _PRELUDE + r"""
while [ $# != 0 ]; do
    [ -f "$2" ] && head -c "$1" "$2" | md5sum && stat -L -c %s "$2"; end
    shift 2
done
"""  # fmt: skip
READ = _PRELUDE + r"""
unstated=$1 offset=$2; shift 2
state() { stat -L -c '%s %Y %y' /proc/self/fd/0; }
send() {
    before=$(state) && { [ $offset = 0 ] || dd bs=1 skip=$offset count=0 2>/dev/null; } &&
        head -c $((${before%% *} + unstated)) >&3 && after=$(state) &&
        printf '%s\n' read "$before" "$after"
}
for file do
    if [ -d "$file" ]; then report="it is a folder, not a file"
    elif [ -e "$file" ] && [ ! -f "$file" ]; then report="it is not a file"
    else { report=$({ send <"$file"; } 2>&1); } 3>&1
    fi
    end; printf %s "$report"; end
done
"""  # fmt: skip
# dd skips whole MiB, because busybox's tail cannot count to 4 GiB.
TAR_FROM = _PRELUDE + r"""
mebibytes=$1 bytes=$2; shift 2
skip() {
    [ $mebibytes = 0 ] || dd bs=1048576 count=$mebibytes iflag=fullblock of=/dev/null 2>/dev/null &&
        if [ $bytes = 0 ]; then cat; else tail -c +$((bytes + 1)); fi
}
{ report=$({ { tar "$@" 2>&4; printf '\n%s' $? >&4; } | skip >&3; } 4>&1) || exit; } 3>&1
end; printf %s "$report"; end
"""  # fmt: skip
TAR_DIGEST = _PRELUDE + r"""
tar "$@" 2>/dev/null | md5sum || exit; end
"""  # fmt: skip

PURPOSES = {
    FROM_ARCHIVE: "upload",
    FROM_STREAM: "upload",
    SURVEY: "list files",
    DIGEST: "checksum",
    READ: "download",
    TAR_FROM: "download",
    TAR_DIGEST: "checksum",
}
