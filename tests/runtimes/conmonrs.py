"""A stand-in for the streaming server of conmon-rs, written from its source alone."""

import json
import socket
import threading
from contextlib import contextmanager, suppress

from websockets.frames import Frame, Opcode
from websockets.server import ServerProtocol

_NOT_GET = (
    b"HTTP/1.1 405 Method Not Allowed\r\ncontent-length: 28\r\n\r\nRequest method must be `GET`"
)


def _serve(sock):
    """Echo one piece of input, and exit with the number in it. EOF ends the session."""
    if (head := sock.recv(65536)).startswith(b"POST"):
        return sock.sendall(_NOT_GET)
    protocol = ServerProtocol(subprotocols=["v5.channel.k8s.io"])
    protocol.receive_data(head)
    protocol.send_response(protocol.accept(protocol.events_received()[0]))
    while not protocol.close_sent:
        sock.sendall(b"".join(protocol.data_to_send()))
        protocol.receive_data(sock.recv(65536))
        for frame in protocol.events_received():
            if not (isinstance(frame, Frame) and frame.opcode is Opcode.BINARY):
                continue
            if frame.data[0] == 0:
                protocol.send_binary(b"\1" + frame.data[1:])
                if code := int(frame.data[1:]):
                    causes = [{"reason": "ExitCode", "message": str(code)}]
                    status = {"status": "Failure", "reason": "NonZeroExitCode"}
                    protocol.send_binary(
                        b"\3" + json.dumps(status | {"details": {"causes": causes}}).encode()
                    )
            if frame.data[0] in (0, 255):
                protocol.send_close(1000, "done")
                break
    sock.sendall(b"".join(protocol.data_to_send()))
    while sock.recv(65536):
        pass


@contextmanager
def websocket_only_server():
    """Yield its URL."""

    def accept():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as sock, suppress(ConnectionError):
                    _serve(sock)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/exec/token"
        listener.shutdown(socket.SHUT_RDWR)
