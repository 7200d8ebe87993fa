"""The official Python client, as a command for the conformance suite.

streamsrv conform-client -- python examples/adapters/official.py
"""

import os
import sys
import threading

from kubernetes import client, config
from kubernetes.stream import stream

config.load_kube_config()
session = stream(
    client.CoreV1Api().connect_get_namespaced_pod_exec,
    "demo",
    "default",
    command=sys.argv[1:],
    stdin=True,
    stdout=True,
    stderr=True,
    binary=True,
    _preload_content=False,
)


def send_stdin():
    while data := os.read(0, 32768):
        session.write_stdin(data)
    session.close_channel(0)


def pass_on(data, file):
    file.buffer.write(data)
    file.buffer.flush()


threading.Thread(target=send_stdin, daemon=True).start()
is_open = True
while is_open:
    is_open = session.is_open()  # one more round after the close, for what is left
    session.update(timeout=0.1)
    pass_on(session.read_stdout(timeout=0), sys.stdout)
    pass_on(session.read_stderr(timeout=0), sys.stderr)
sys.exit(session.returncode)
