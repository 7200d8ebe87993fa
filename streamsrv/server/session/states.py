"""The lifetimes of a session, a job and an attachment, each as one table.

An exec involves all three, and they end at different times:

* The **session** is the client's view. It ends as soon as its outcome is known: the command has
  finished, something has failed, or the client has disconnected.
* The **job** is the command. It can outlive the session, to handle SIGHUP or because
  `--on-disconnect keep` lets it run on.
* The **attachment** joins the two. When the session ends, it passes on the input that is left,
  and then detaches from the job.

A table maps each state to the events that lead out of it. An event that is missing from the
current row is ignored. That settles every race: if the command exits just as the client leaves,
the first event moves the state, and the second finds no entry, or a harmless one.
"""

from typing import Literal

from streamsrv.server.statemachine import Table

# The names of the final states are the audit log's and the metrics' values for `outcome`.
SessionState = Literal["active", "completed", "failed", "disconnected"]
SessionEvent = Literal["complete", "fail", "disconnect"]
SESSION: Table[SessionState, SessionEvent] = {
    "active": {"complete": "completed", "fail": "failed", "disconnect": "disconnected"},
    "completed": {},
    "failed": {},
    "disconnected": {},
}

# When its attachment detaches, a job's policy picks one of "hang up", "keep" and "release".
JobState = Literal["starting", "running", "exited", "hung up", "kept", "released"]
JobEvent = Literal["start", "exit", "hang up", "keep", "release"]
JOB: Table[JobState, JobEvent] = {
    "starting": {"start": "running", "release": "released"},
    "running": {"exit": "exited", "hang up": "hung up", "keep": "kept", "release": "released"},
    # The rest of the output goes to the client, and then the result.
    "exited": {"hang up": "released", "keep": "released", "release": "released"},
    # In these two, output is read and dropped, so that the command can still write.
    "hung up": {"exit": "released", "release": "released"},
    "kept": {"exit": "released", "release": "released"},
    "released": {},  # the command's streams are closed, even if it still runs
}

AttachmentState = Literal["starting", "streaming", "flushing", "awaiting exit", "detached"]
AttachmentEvent = Literal["start", "fail", "end", "disconnect", "flush", "exit", "timeout"]
ATTACHMENT: Table[AttachmentState, AttachmentEvent] = {
    "starting": {"start": "streaming", "fail": "detached"},
    "streaming": {"end": "detached", "disconnect": "flushing"},
    # The client has left. What it sent goes on to the command, which gets time to act on it.
    "flushing": {"flush": "awaiting exit", "end": "detached", "timeout": "detached"},
    "awaiting exit": {"exit": "detached", "timeout": "detached"},
    "detached": {},
}
