"""A pod's web server: `web.py PORT FOLDER` answers 200 if the path's file is in FOLDER, else 404.

It shares its port with others of its kind, as a server must if it is to be replaced with no gap.
Each answer adds a line to the file `answered` in FOLDER.
"""

import socket
import sys
from contextlib import suppress
from pathlib import Path

port, folder = int(sys.argv[1]), Path(sys.argv[2])
with socket.create_server(("127.0.0.1", port), reuse_port=True) as listener:
    while True:
        with suppress(OSError), listener.accept()[0] as client:
            if request := client.recv(65536).decode().split():
                status = 200 if (folder / request[1].removeprefix("/")).exists() else 404
                client.sendall(b"HTTP/1.1 %d -\r\nContent-Length: 0\r\n\r\n" % status)
                with (folder / "answered").open("a") as answered:
                    print(status, file=answered)
