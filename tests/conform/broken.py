"""`streamsrv serve` with one fault put in: `python -m tests.conform.broken FAULT serve ...`"""

import copy
import os
import sys
from dataclasses import replace

from msgspec import structs

from streamsrv.common import limits
from streamsrv.protocols import portforward, remotecommand
from streamsrv.protocols.status import Exited
from streamsrv.server.api.exchange import Exchange
from streamsrv.server.exec import attachment
from streamsrv.server.jobs.table import JobTable
from streamsrv.server.runtime.local.console import Console
from streamsrv.server.runtime.local.runtime import ProcessRuntime
from streamsrv.server.session.logfiles import LogFiles
from streamsrv.server.tokens import Tokens
from streamsrv.server.unix.children import ChildProcess
from streamsrv.wire.transport.channel import Channel
from streamsrv.wire.transport.sockets import SocketLink
from streamsrv.wire.transport.spdy import SpdyConnection
from streamsrv.wire.transport.websocket import WebSocketConnection
from tests.support.patched import main


def alter_arguments(owner, name, alter):
    original = getattr(owner, name)
    setattr(owner, name, lambda self, *arguments: original(self, *alter(*arguments)))


async def do_nothing(*_):
    pass


def v4_websocket_has_no_status():
    versions = remotecommand.WEBSOCKET_VERSIONS
    versions[remotecommand.V4] = versions[remotecommand.V1]


def prefers_its_newest_version():
    remotecommand.negotiate = lambda offered, known: max({*offered} & {*known}, default=None)


def drops_empty_arguments():
    def alter(pod, container, argv, stdio, options):
        return pod, container, [word for word in argv if word], stdio, options

    alter_arguments(ProcessRuntime, "exec_with", alter)


def ignores_spdy_pings():
    SpdyConnection._receive_ping = lambda *_: None


def sends_empty_pongs():
    alter_arguments(WebSocketConnection, "_pong", lambda *_: ())


def translates_line_ends_in_input():
    alter_arguments(Channel, "deliver", lambda data: [bytes(data).replace(b"\r", b"\n")])


def treats_output_as_text():
    alter_arguments(
        SpdyConnection,
        "write_data",
        lambda channel, data: (channel, bytes(data).decode(errors="replace").encode()),
    )


def always_tells_of_success():
    attachment.Exited = lambda code: Exited(0)


def swaps_width_and_height():
    alter_arguments(ChildProcess, "resize", lambda size: [remotecommand.TerminalSize(*size[::-1])])


def leaves_commands_running():
    os.environ["STREAMSRV_ON_DISCONNECT"] = "keep"


def attaches_without_stderr():
    alter_arguments(Console, "attach", lambda stdio: [replace(stdio, stderr=False)])


def has_no_half_close():
    SocketLink.send_eof = do_nothing


def sends_the_port_big_endian():
    portforward.port_prefix = lambda port: port.to_bytes(2, "big")


def ignores_tail_lines():
    LogFiles.seek_to_tail = do_nothing


def misses_log_rotation():
    LogFiles.look_ahead = do_nothing


def ignores_label_selectors():
    parameter = Exchange.parameter
    Exchange.parameter = lambda self, name, *rest: parameter(
        self, name.replace("labelSelector", "ignored"), *rest
    )


def ignores_sigpipe():
    def alter(pod, container, argv, stdio, options):
        return pod, container, ["env", "--ignore-signal=PIPE", *argv], stdio, options

    alter_arguments(ProcessRuntime, "exec_with", alter)


def runs_a_job_again():
    def alter(call):
        return [structs.replace(call, request=replace(call.request, job=call.request.id))]

    alter_arguments(JobTable, "_start", alter)


def ignores_variables():
    def alter(pod, container, argv, stdio, options):
        return pod, container, argv, stdio, replace(options, env={})

    alter_arguments(ProcessRuntime, "exec_with", alter)


def restarts_lost_jobs():
    alter_arguments(JobTable, "_start", lambda call: [structs.replace(call, must_exist=False)])


def never_pings():
    limits.PING_INTERVAL = 3600


def keeps_used_urls():
    redeem = Tokens.redeem
    Tokens.redeem = lambda self, token: redeem(copy.deepcopy(self), token)


if __name__ == "__main__":
    globals()[fault := sys.argv.pop(1)]()
    main(fault)
