"""Whole sessions that cost no start of kubectl, for tests that repeat them hundreds of times."""

from contextlib import closing

from . import spdy
from .wire import V4, V5, WebSocket, command_path, exit_code

SIZE = b'{"Width":132,"Height":40}'


def exec_over_websocket(target, *command, stdin=b"", tty=False):
    """Return the exit code, stdout and stderr. A terminal's size goes with the request."""
    path = command_path(*command, streams="stdin stdout " + ("tty" if tty else "stderr"))
    with closing(WebSocket(target, path, V5, early=tty and b"\x04" + SIZE)) as client:
        if stdin:
            client.write(0, stdin)
            client.send(b"\xff\x00")
        channels = client.read_to_end()
    return exit_code(channels[3]), channels.get(1, b""), channels.get(2, b"")


def exec_over_spdy(target, *command, stdin=b"", tty=False):
    """Return the exit code, stdout and stderr. A terminal's size goes with its stream."""
    path = command_path(*command, streams="stdin stdout " + ("tty" if tty else "stderr"))
    with closing(spdy.upgrade(target, path, V4)) as link:
        client = spdy.Spdy(link)
        error, input_, output = map(client.open, ["error", "stdin", "stdout"])
        errors = client.open("resize", SIZE) if tty else client.open("stderr")
        if stdin:
            client.write(input_, stdin, fin=True)
        client.wait_for_goaway()
    return exit_code(client.data[error]), client.data[output], client.data[errors]


EXECS = [exec_over_websocket, exec_over_spdy]
