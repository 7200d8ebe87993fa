"""A SPDY connection."""

from collections.abc import Callable, Mapping

import trio

from streamsrv.common import limits
from streamsrv.common.tasks import Notifier
from streamsrv.protocols import spdy
from streamsrv.protocols.errors import ProtocolError
from .channel import Channel
from .connection import Connection
from .link import Buffer, Link

# In the units of `protocols.work`
REPLY_WORK = 8  # the cost of sending a frame
_STREAM_WORK = 64  # the cost of what a new stream sets off, such as a connection to a pod's port


class SpdyConnection(Connection):
    """A connection whose channels are SPDY streams. Only the client opens them.

    A server sets `on_stream` before `running()`. It is called with each new stream before any reply
    is sent, and returns whether to accept it. The stream's headers are valid only during that call.
    """

    def __init__(self, link: Link, *, client: bool) -> None:
        super().__init__(link, client=client)
        self.on_stream: Callable[[Channel], bool] = lambda channel: False
        self._encoder = spdy.Encoder()
        self._decoder = spdy.Decoder(self._work)
        self._last_stream_id = -1
        self._last_ping_id = -1 if client else 0
        self._unanswered: set[int] = set()
        self._answered = Notifier()

    def start_stream(self, headers: Mapping[str, str]) -> Channel:
        """As a client, open a stream. Write to it only after `wait_accepted`."""
        self._last_stream_id += 2
        channel = self.channels[self._last_stream_id] = Channel(self, self._last_stream_id, headers)
        self._unanswered.add(channel.number)
        self._send(spdy.SynStream(channel.number, headers))
        return channel

    async def wait_accepted(self, channel: Channel) -> None:
        while channel.number in self._unanswered:
            if channel.was_reset or self.ended.is_set():
                self._unanswered.discard(channel.number)
                raise trio.BrokenResourceError("the server did not accept the stream")
            await self._answered.wait()

    def write_data(self, channel: Channel, data: Buffer) -> None:
        self._write(spdy.data_head(channel.number, len(data)), data)

    def write_eof(self, channel: Channel) -> None:
        self._write(spdy.data_head(channel.number, 0, fin=True))
        self._forget_if_done(channel)

    def write_reset(self, channel: Channel) -> None:
        if self.channels.pop(channel.number, None):
            self._send(spdy.RstStream(channel.number))

    def forget(self, channel: Channel) -> None:
        """Stop tracking a stream that we have ended, without waiting for the peer's end."""
        channel.discard_input()
        self.channels.pop(channel.number, None)

    def _send(self, frame: spdy.Frame) -> None:
        self._write(self._encoder.encode(frame))

    def _receive(self, data: Buffer) -> None:
        for frame in self._decoder.receive(data):
            match frame:
                case spdy.Data():
                    if channel := self.channels.get(frame.stream_id):
                        self._deliver(channel, frame.data)
                case spdy.SynStream():
                    self._receive_stream(frame)
                case spdy.SynReply():
                    self._unanswered.discard(frame.stream_id)
                    self._answered.notify()
                case spdy.RstStream():
                    if channel := self.channels.pop(frame.stream_id, None):
                        channel.deliver_reset()
                        self._answered.notify()
                    continue
                case spdy.Ping():
                    our_parity = 1 if self.client else 0
                    if frame.id and frame.id % 2 != our_parity:  # it is no echo of our own ping
                        self._receive_ping(frame)
                    continue
                case spdy.GoAway():
                    self._receive_close(normal=frame.status == 0)
                    return
            if frame.fin and (channel := self.channels.get(frame.stream_id)):
                channel.deliver_fin()
                self._forget_if_done(channel)

    def _has_unparsed(self) -> bool:
        return bool(self._decoder.unparsed)

    def _decoders_hold(self) -> int:
        return self._decoder.held

    def _receive_ping(self, ping: spdy.Ping) -> None:
        self._work.left -= REPLY_WORK
        self._count_ping()
        self._send(ping)

    def _receive_stream(self, frame: spdy.SynStream) -> None:
        number = frame.stream_id
        # A command's few streams come before its first keystroke, so they should not have to queue.
        self._work.left -= REPLY_WORK if self._last_stream_id < 9 else _STREAM_WORK
        if self.client or number % 2 == 0 or number <= self._last_stream_id:
            if number in self.channels:
                raise ProtocolError(f"SPDY stream {number} was opened twice")
            self._send(spdy.RstStream(number, spdy.ResetStatus.PROTOCOL_ERROR))
            return
        self._last_stream_id = number
        channel = Channel(self, number, frame.headers)
        if len(self.channels) < limits.SPDY_STREAMS and self.on_stream(channel):
            channel.headers = {}  # up to 64 KiB, and only `on_stream` needs them
            self.channels[number] = channel
            self._send(spdy.SynReply(number))
        else:
            self._send(spdy.RstStream(number, spdy.ResetStatus.REFUSED_STREAM))

    def _forget_if_done(self, channel: Channel) -> None:
        if channel.sent_eof and channel.received_eof:
            self.channels.pop(channel.number, None)

    def _ping(self) -> None:
        self._last_ping_id += 2
        self._send(spdy.Ping(self._last_ping_id))

    def _end(self) -> None:
        super()._end()
        self._answered.notify()

    def _send_close(self) -> None:
        for channel in list(self.channels.values()):
            channel.write_eof()
        self._send(spdy.GoAway(max(self._last_stream_id, 0), status=bool(self.violation)))
