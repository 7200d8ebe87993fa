"""kr8s, as a command for the conformance suite. It offers only v4, and so can send no stdin.

streamsrv conform-client -- python examples/adapters/with_kr8s.py
"""

import sys
from types import SimpleNamespace

from kr8s.objects import Pod


def flushing(file):
    return SimpleNamespace(write=lambda data: (file.buffer.write(data), file.buffer.flush()))


pod = Pod.get("demo", "default", timeout=1)
outputs = {"stdout": flushing(sys.stdout), "stderr": flushing(sys.stderr)}
sys.exit(pod.exec(sys.argv[1:], check=False, capture_output=False, **outputs).returncode)
