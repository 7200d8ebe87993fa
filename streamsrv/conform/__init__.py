"""The conformance suite. It checks a server from outside, as a client of one pod.

Each layer imports only from those above it:

    assertions, hints, scripts    how a check fails, and why it may have; shell scripts for the pod
    trace, traced                 SPDY and WebSocket connections that record every frame
    tracedcommand                 the streams of an exec on one of those, from either side
    check, attempt, runner        what a check is; running one; running all
    baseline, report              known failures; text, JSON and JUnit
    target, sandbox               the pod's URLs; the suite's own pod in a bare runtime
    probedcommand, probe          an exec or attach under test; the object that a check is given
    survey                        preparing and cleaning the pod
    builtin, forwarding, upgrades,
      taggedoutput, taggedlog     helpers for the checks of one subject
    checks/                       all the checks of a server
    clients/                      the checks of a client, and the scripted server that they need
"""
