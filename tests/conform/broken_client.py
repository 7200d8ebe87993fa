"""`streamsrv exec` with one fault put in: `python -m tests.conform.broken_client FAULT exec ...`"""

import ssl
import sys

import streamsrv.cli
from streamsrv.certs.contexts import client_context
from streamsrv.cli import console
from streamsrv.protocols import status, websocket
from streamsrv.wire.transport.channel import Channel
from streamsrv.wire.transport.websocket import WebSocketConnection


def exit_code():
    try:
        streamsrv.cli.main(prog_name="streamsrv")
    except SystemExit as ending:
        return ending.code


def drops_empty_arguments():
    sys.argv[:] = filter(None, sys.argv)


def trusts_any_server():
    trusting, wrap = client_context(verify=False), ssl.SSLContext.wrap_socket
    ssl.SSLContext.wrap_socket = lambda _, *rest, **options: wrap(trusting, *rest, **options)


def always_exits_with_0():
    exit_code()
    sys.exit(0)


def treats_output_as_text():
    write = console._write
    console._write = lambda fd, data: write(fd, bytes(data).decode(errors="replace").encode())


def never_ends_stdin():
    WebSocketConnection.write_eof = lambda *_: None


def sends_empty_pongs():
    pong = WebSocketConnection._pong
    WebSocketConnection._pong = lambda self, _: pong(self)


def keeps_only_the_last_frame_of_the_status():
    deliver = Channel.deliver

    def replace_status(channel, data):
        if channel.headers.get("streamtype") == "error" and bytes(data[:1]) == b"{":
            data = data if bytes(data[-1:]) == b"}" else b""
        deliver(channel, data)

    Channel.deliver = replace_status


def takes_pongs_for_data():
    websocket.Pong = websocket.Fragment


def knows_only_success_and_failure():
    decode = status.decode
    status.decode = lambda *what: status.Exited(int(decode(*what) != status.Exited(0)))


def tries_again():
    if not exit_code():
        sys.exit(0)


if __name__ == "__main__":
    globals()[sys.argv.pop(1)]()
    sys.exit(exit_code())
