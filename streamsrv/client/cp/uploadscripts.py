"""The shell scripts that receive an upload in the container.

Each takes the target, the source's name and a name for the staging folder as its first arguments.
That name ends in `-N`, for the number of the attempt. A script builds `copy` in the staging folder,
checks that all of it has arrived, renames it into place, and prints `placed`. Through a kubelet, a
lost connection looks like the end of stdin, so the input itself must prove that it is whole.
"""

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
