"""The shell scripts that our client's `cp` runs in a container.

The server knows them too, so that its audit log can name one instead of spelling it out.
"""

_COMMON = r"""
export LC_ALL=C
exists() { [ -e "$1" ] || [ -L "$1" ]; }
need() {
    for tool do
        command -v "$tool" >/dev/null ||
            { echo "the container has no $tool, which cp needs" >&2; exit 127; }
    done
}
"""

# An upload's script takes the target, the source's name and a name for the staging folder as its
# first arguments. That name ends in `-N`, for the number of the attempt. A script builds `copy` in
# the staging folder, checks that all of it has arrived, puts it in place, and prints `placed`.
# Through a kubelet, a lost connection looks like the end of stdin, so the input itself must prove
# that it is whole.
_STAGE = r"""
target=$1 name=$2 stage=$3; shift 3
fail() { printf '%s: %s\n' "$1" "${2##*: }" >&2; exit 1; }
stage_in() {
    folder=$1 stage=${1%/}/${stage##*/}
    for earlier in "${stage%-*}"-*; do  # once renamed, an attempt that still runs can place nothing
        [ -d "$earlier" ] && mv "$earlier" "$earlier.old" && rm -rf "$earlier.old"
    done 2>/dev/null
    why=$(umask 077; mkdir "$stage" 2>&1)
}
make_stage() {
    trap 'trap "" HUP INT TERM PIPE; case $stage in */*) rm -rf "$stage"; esac' EXIT
    trap 'exit 1' HUP INT TERM PIPE
    in_place=
    if [ -d "$target" ]; then stage_in "$target" || fail "$target" "$why"
    elif ! exists "$target"; then stage_in "${target%/*}/" || fail "$target" "$why"
    elif [ -p "$target" ]; then fail "$target" "it is not a file"  # it could block for ever
    elif [ -c "$target" ] || ! stage_in "${target%/*}/"; then
        in_place=yes
        stage_in "${TMPDIR:-/tmp}" || stage_in /dev/shm || fail "$target" "$why"
    fi
}
"""

# A process takes far longer to start than a rename takes, so each is given many files at a time.
# Every conflict is found before the first rename, and from then on a disconnect stops nothing.
_PLACE = r"""
merges() { [ -d "$1" ] && [ ! -L "$1" ] && [ -d "$2" ]; }
replaces() { [ -f "$1" ] && [ ! -L "$1" ] && [ -f "$2" ]; }
check() {
    if merges "$1" "$2"; then
        for child in "$1"/* "$1"/.[!.]* "$1"/..?*; do
            if exists "$child"; then check "$child" "$2/${child##*/}"; fi
        done
    elif [ -d "$1" ] && [ ! -L "$1" ] && exists "$2"; then fail "$2" "it is not a folder"
    elif [ -d "$2" ] && { [ ! -L "$2" ] || [ "$2" = "$target" ]; }; then fail "$2" "it is a folder"
    elif replaces "$1" "$2" && [ -w "$2" ] || [ "$in_place" ]; then :
    elif [ -e "$2" ] && [ ! -f "$2" ] && [ ! -L "$2" ]; then fail "$2" "it is not a file"
    elif [ ! -w "${2%/*}/" ] && [ "${2%/*}/" != "$writable" ]; then
        writable=${2%/*}/  # busybox's test knows nothing of ACLs
        why=$(mkdir "$writable${stage##*/}" 2>&1) || fail "$2" "$why"
        rm -r "$writable${stage##*/}"
    fi
}
adopt() {  # as if made in a set-gid folder of this group: tar has set groups and modes of its own
    wanted=$1; shift
    chgrp -hR "$wanted" "$@" 2>/dev/null || echo "cannot give the copy its folder's group" >&2
    find "$@" -type d -exec chmod g+s {} + 2>/dev/null
}
place_of() { place=${only:-$to/${1##*/}}; }
overwrite() {
    place_of "$1"
    why=$({ chmod u+r "$1" && cat "$1" >"$place"; } 2>&1) || fail "$place" "$why"
    rm -f "$1"
}
inherit() (  # give each file the owner and mode of the one that it replaces
    for file do shift; place_of "$file"; replaces "$file" "$place" && set -- "$@" "$file"; done
    [ $# != 0 ] || exit 0
    states=$(
        for file do shift; place_of "$file"; set -- "$@" "$place"; done; stat -L -c %u:%g/%a "$@"
    ) || exit
    for wanted in $(printf '%s\n' $states | sort -u); do (
        for state in $states; do [ $state != $wanted ] || set -- "$@" "$1"; shift; done
        chown ${wanted%/*} "$@" 2>/dev/null && exec chmod ${wanted#*/} "$@"
        chmod ${wanted#*/} "$@" || exit
        for file do place_of "$file"; if [ -w "$place" ]; then overwrite "$file"; fi; done
    ) || exit; done
)
move() {
    if [ -g "$to" ] && own=$(stat -L -c %g "$to") && [ "$own" != "$group" ]; then
        adopt "$own" "$@"
    fi
    inherit "$@" || exit
    why=$(mv -f "$@" "${only:-$to/}" 2>&1) && return
    for file do  # a file that is mounted, as /etc/hosts is, cannot be renamed over
        place_of "$file"
        if replaces "$file" "$place"; then overwrite "$file"
        elif exists "$file"; then fail "$place" "$why"; fi
    done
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
group= writable= only= to=
check "$stage/copy" "$target"
if [ -g "$folder" ] && group=$(stat -L -c %g "$folder"); then adopt "$group" "$stage/copy"; fi
trap '' HUP INT TERM PIPE
if [ -d "$target" ]; then merge "$stage/copy" "$target"
elif only=$target; [ "$in_place" ]; then overwrite "$stage/copy"
else move "$stage/copy"
fi
echo placed
"""

# Its further arguments are for tar. `packing.Packer` describes the archive.
_EXTRACT = r"""
need tar
if [ -d "$target" ]; then target=${target%/}/$name; fi
make_stage
tar -xmf - -C "$stage" "$@" || exit
[ -e "$stage/whole" ] || fail "$target" "the archive was cut short"
for note in "$stage"/spoilt-*; do
    [ -e "$note" ] || break
    spoilt=$(cat "$note" && echo .) && rm -f "$stage/${spoilt%.}" || exit
done
"""

# Its input is the file and then a marker. Its further arguments are that marker, and whether to
# make the folders above the target.
_RECEIVE = r"""
need cat tail stat truncate
case $target in */) false ;; *) [ ! -d "$target" ] ;; esac || fail "$target" "it is a folder"
[ -z "$2" ] || why=$(mkdir -p "${target%/*}/" 2>&1) || fail "$target" "$why"
make_stage
cat >"$stage/copy" || exit
[ "$(tail -c ${#1} "$stage/copy")" = "$1" ] || fail "$target" "the input was cut short"
size=$(stat -c %s "$stage/copy") && truncate -s $((size - ${#1})) "$stage/copy" || exit
"""

# When containerd loses its client, it kills the command's first process. A subshell can clean up.
FROM_ARCHIVE = f"({_COMMON}{_STAGE}{_EXTRACT}{_PLACE}); exit"
FROM_STREAM = f"({_COMMON}{_STAGE}{_RECEIVE}{_PLACE}); exit"

# The other scripts' output is a series of sections, each followed by a marker, so that a cut shows
# even if the session's status does not. The marker is a random word twice: /proc has it once.
# No path has two slashes at its end, so those end an entry in a list.
_PRELUDE = _COMMON + r"""
marker=$1$1; shift
end() { printf %s "$marker"; }
need head stat
end
"""  # fmt: skip
MATCH = _PRELUDE + r"""
IFS=
if exists "$1"; then printf '%s//\n' "$1"
else for path in $1; do if exists "$path"; then printf '%s//\n' "$path"; fi; done
fi
end
"""  # fmt: skip
SURVEY = _PRELUDE + r"""
has_empty=$1 has_failed=$2; shift 2
date +%s; end
find "$@" -exec stat -c '%f %s %Y %h %d:%i %n//' {} + 2>/dev/null; end
[ -z "$has_empty" ] || find "$@" -type f -size 0c -exec cat {} + 2>&1 | head -c 1; end
[ -z "$has_failed" ] || find "$@" -type d -exec sh -c '
    for folder do true <"$folder/." || printf "%s//\n" "$folder"; done' sh {} + 2>/dev/null; end
"""  # fmt: skip
DIGEST = _PRELUDE + r"""
while [ $# != 0 ]; do
    [ -f "$2" ] && head -c "$1" "$2" | md5sum && stat -L -c %s "$2"; end
    shift 2
done
"""  # fmt: skip
# The offset is for the first file.
READ = _PRELUDE + r"""
unstated=$1 offset=$2; shift 2
state() { stat -L -c '%s %Y %y' /proc/self/fd/0; }
send() {
    before=$(state) && { [ $offset = 0 ] || dd bs=1 skip=$offset count=0 2>/dev/null; } &&
        head -c $((${before%% *} + unstated)) >&3 && after=$(state) &&
        printf '%s\n' read "$before" "$after"
}
for file do
    if [ -d "$file" ]; then report="it is a folder"
    elif [ -e "$file" ] && [ ! -f "$file" ]; then report="it is not a file"
    else { report=$({ send <"$file"; } 2>&1); } 3>&1
    fi
    end; printf %s "$report"; end
    offset=0
done
"""  # fmt: skip

PURPOSES = {
    FROM_ARCHIVE: "upload",
    FROM_STREAM: "upload",
    MATCH: "list files",
    SURVEY: "list files",
    DIGEST: "checksum",
    READ: "download",
}
