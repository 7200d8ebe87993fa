"""The longer scripts that run in the pod. They are POSIX sh, and write no file.

Every process that a run starts has that run's random mark in the environment variable `MARK`.
The final sweep ends the processes that have the mark, and no others.
"""

MARK = "STREAMSRV_CONFORM"

# A trap makes the shell wait for its child. An orphan would stay a zombie: few pods' PID 1 reaps.
PRELUDE = "trap exit HUP TERM; "

# Prints facts about the pod named $1. The main process is the oldest one with this script's parent
# and mount namespace. It need not be PID 1, which may belong to the sandbox or the host.
SURVEY = r"""
pod=$1
for stat in /proc/[0-9]*/stat; do
  dir=${stat%/stat}
  read -r line < $stat || continue
  set -- ${line##*) }
  [ "$2" = $PPID ] && [ $dir != /proc/$$ ] && [ $dir/ns/mnt -ef /proc/$$/ns/mnt ] || continue
  [ $dir = /proc/1 ] || tr '\0' '\n' < $dir/environ | grep -qxF "HOSTNAME=$pod" || continue
  [ -n "$main" ] && [ ${20} -ge $ticks ] || { main=${dir#/proc/}; ticks=${20}; }
done 2>/dev/null
if [ -n "$main" ] && [ -w /proc/$main/fd/1 ]; then
  echo main $main
  echo started $(($(sed -n 's/^btime //p' /proc/stat) + ticks / 100))
  echo output $(readlink /proc/$main/fd/1)
  echo command $(tr '\0' ' ' < /proc/$main/cmdline | head -c 20)
fi
case $(busybox nc --help 2>&1) in
  *'-s ADDR'*'-e PROG'* | *'-e PROG'*'-s ADDR'*) echo bind -s 127.0.0.1;;
  *'-e PROG'*) echo bind 127.0.0.1;;
esac
echo surveyed yes
"""

# Kills processes marked $1, children first so that their parents reap them. Prints how many remain.
_SWEEP = rf"""
sweep() {{
  for round in 1 2 3 4 5 6 7 8 9 10 11 12; do
    marked=$(grep -l "{MARK}=$1" /proc/[0-9]*/environ 2>/dev/null | cut -d/ -f3)
    [ -n "$marked" ] || break
    [ $round -lt 9 ] && signal=TERM || signal=KILL
    parents=" $(for pid in $marked; do
      read -r line < /proc/$pid/stat && set -- ${{line##*) }} && printf '%s ' $2
    done 2>/dev/null)"
    for pid in $marked; do
      case $parents in *" $pid "*) ;; *) kill -$signal $pid 2>/dev/null;; esac
    done
    sleep 0.2
  done
  set -- $marked
  echo $#
}}
"""
SWEEP = _SWEEP + 'sweep "$1"'

# Prints `busy` and exits if something already listens on port $1.
_LISTENING = r"""
listening() { grep -qs ":$(printf %04X $1) 0*:0000 0A" /proc/net/tcp /proc/net/tcp6; }
listening $1 && { echo busy; exit; }
"""
FREE_PORT = _LISTENING + "echo ready"

# Serves one TCP connection: prints its process id, then runs the mode that the first line names.
SERVICE = r"""
echo $$
read -r mode amount pause
case $amount$pause in *[!0-9]*) exit;; esac
case $mode in
  echo) exec cat;;
  count) exec wc -c;;
  zeros) exec head -c $amount /dev/zero;;
  endless) exec cat /dev/zero;;
  digest) echo ready; sleep $pause; head -c $amount | md5sum;;
esac
"""

# Serves the script $2 on port $1, with $3 as nc's bind arguments. The listener and its children get
# the mark $4, and are swept at EOF on stdin, so that even a killed run leaves none behind.
LISTEN = rf"""
trap '' HUP; trap : PIPE TERM
{_LISTENING}{_SWEEP}
{MARK}=$4 busybox nc -ll -p $1 $3 -e busybox sh -c "$2" </dev/null >/dev/null 2>&1 &
for try in $(seq 200); do
  kill -0 $! || break
  listening $1 && {{ echo ready; read -r _; break; }}
  sleep 0.05
done
echo busy
sweep "$4" >/dev/null
"""

# Polls until the given pids end, as sh can only wait for its children. A zombie's cmdline is empty.
AWAIT_END = r"""
echo watching
for try in $(seq 400); do
  alive=
  for pid; do [ -n "$(head -c 1 /proc/$pid/cmdline 2>/dev/null)" ] && alive=yes; done
  [ -n "$alive" ] || { echo gone; exit; }
  sleep 0.5 || exit
done
"""
