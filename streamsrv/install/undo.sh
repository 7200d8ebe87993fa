#!/bin/sh
# Puts back what a `streamsrv install` has changed. It needs only the shell's usual tools and
# systemctl, and can be run again if it is cut short. $1 is the folder of transaction.py.
cd "$1" || exit 0
new=.streamsrv-new
# An installer that is done renames the same folder, so only one of the two can win.
if mv -T pending undoing 2> /dev/null || [ -d undoing ]; then
  echo "<3>streamsrv install did not finish, so its changes are being undone"
  while read -r verb first rest; do
    case $verb in
      restore) mkdir -p "$(dirname "$rest")" && cp -aT "undoing/$first" "$rest$new" &&
        mv -T "$rest$new" "$rest" ;;
      remove) rm -f "$rest" "$rest$new" ;;
      rmtree) rm -rf "$rest" ;;
      rmdir) rmdir "$rest" 2> /dev/null ;;
      systemctl) systemctl "$first" ${rest:+"$rest"} < /dev/null ;;
    esac
  done < undoing/journal
  sync -f .
fi
units=/etc/systemd/system
systemctl stop streamsrv-undo.timer 2> /dev/null
for file in multi-user.target.wants/streamsrv-undo.timer streamsrv-undo.timer streamsrv-undo.service; do
  rm -f $units/$file $units/$file$new
done
cd / && rm -rf "$1"
rmdir "$(dirname "$1")" 2> /dev/null
systemctl daemon-reload
