"""The conformance suite: it checks a streaming server from outside, as a client of one pod.

Each layer imports only from those above it:

    assertions, scripts, target   how a check fails; shell scripts for the pod; the pod's URLs
    trace, traced                 SPDY and WebSocket connections that record every frame
    probedcommand, probe          an exec or attach under test; the object that a check is given
    forwarding, upgrades,
      taggedoutput, taggedlog     helpers for the checks of one subject
    check, checks/                what a check is, and all the checks
    attempt, survey, runner       running one check; preparing and cleaning the pod; running all
    report                        text, JSON and JUnit
"""
