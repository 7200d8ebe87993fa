"""A call that is cancelled at any one of its checkpoints closes its socket."""

from itertools import count

import pytest
import trio

from streamsrv import Client
from .support import TRANSPORTS, leaking_no_socket


class CancelAtStep(trio.abc.Instrument):
    def __init__(self, scope, step):
        self._scope, self._left = scope, step

    def before_task_step(self, task):
        if not self._left:
            self._scope.cancel()
        self._left -= 1


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_no_checkpoint_of_a_run_leaks_its_socket(server, transport):
    client = Client(server.kubeconfig, transport=transport)
    await client.run("sleeper", ["true"])
    for step in count():
        with leaking_no_socket(), trio.CancelScope() as scope:
            trio.lowlevel.add_instrument(canceller := CancelAtStep(scope, step))
            try:
                await client.run("sleeper", ["true"])
            except trio.Cancelled as error:
                kept = error  # as by a caller's traceback, so only a close frees the socket
                raise
            finally:
                trio.lowlevel.remove_instrument(canceller)
        if not scope.cancel_called:
            break
    assert isinstance(kept, trio.Cancelled)
