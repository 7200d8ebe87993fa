"""The conformance suite for clients. Each check runs the client once, against a scripted server.

served      the server's side of an exec, which a check drives frame by frame
server      an API server with one pod, which hands each exec request to the check
trial       one run of the client: the object that a check is given
checks/     all the checks
"""
