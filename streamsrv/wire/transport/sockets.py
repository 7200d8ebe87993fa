"""A link directly on a non-blocking socket, plain or TLS.

`trio.SSLStream` returns one 16 KiB TLS record per task switch, and its buffers never shrink. Here
OpenSSL reads the socket itself, and one read returns many records.
"""

import mmap
import socket
import ssl
import struct
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import trio
from trio.lowlevel import checkpoint, wait_readable, wait_writable

from streamsrv.common import limits
from .link import Buffer, Link

try:
    from . import linuxtcp
except ImportError:
    _ON_LINUX = False
else:
    _ON_LINUX = True

# The most that a link reads at once, before other tasks get to run
READ_SIZE = 256 * limits.KiB
BULK_READ_SIZE = 1 * limits.MiB  # for bulk data that is passed on as a view
_TLS_RECORD = 16 * limits.KiB
_SMALL_READ = 256
_BATCH_SIZE, _BATCH_TIMEOUT = 768 * limits.KiB, 0.004
_LINGER = struct.Struct("HH" if sys.platform == "win32" else "ii")
_WOULD_BLOCK = (ssl.SSLWantReadError, ssl.SSLWantWriteError, BlockingIOError)
_choosing_alpn = threading.Lock()  # ALPN is a setting of the context, which threads may share


class _ReceiveBuffer(threading.local):
    """The one receive buffer that all of a thread's links share, so an idle link holds none."""

    def __init__(self) -> None:
        # A bytearray would touch every page at once, in each call of the blocking client.
        self.view = memoryview(mmap.mmap(-1, BULK_READ_SIZE, access=mmap.ACCESS_COPY))


_receive_buffer = _ReceiveBuffer()


class SocketLink(Link, trio.abc.HalfCloseableStream):
    """A link on a connected TCP or Unix socket. It owns `sock`, and closes it in `close`.

    For TLS, call `start_tls` before anything is sent or received. A second task that sends, or that
    receives, at the same time gets `BusyResourceError`.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        is_tcp = sock.family in (socket.AF_INET, socket.AF_INET6)
        self._linux_tcp = is_tcp and _ON_LINUX
        self._unread = b""
        self._drained = False  # the last read ended with nothing more to read
        self._read_error: OSError | None = None
        self._room = 0  # what the kernel last had room for, less what was sent since
        self._sending = self._receiving = self._sent_eof = False
        sock.setblocking(False)
        if is_tcp:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if self._linux_tcp:
            linuxtcp.tune(sock)

    async def start_tls(
        self,
        context: ssl.SSLContext,
        hostname: str | None = None,
        alpn: str | None = None,
        before_step: Callable[[], Awaitable[None]] = checkpoint,
    ) -> None:
        """Do the TLS handshake, as a client if `hostname` is given. Raises `OSError`.

        `before_step` is awaited before each step's computation, once its input has come.
        """
        with offering(context, alpn):
            self.socket = tls = context.wrap_socket(
                self.socket,
                server_side=hostname is None,
                server_hostname=hostname,
                do_handshake_on_connect=False,
            )
        if hostname is None:  # the client speaks first
            await wait_readable(tls)
        while True:
            await before_step()
            try:
                tls.do_handshake()
                return
            except ssl.SSLWantReadError:
                wait = wait_readable
            except ssl.SSLWantWriteError:
                wait = wait_writable
            await wait(tls)

    @property
    def alpn(self) -> str | None:
        sock = self.socket
        return sock.selected_alpn_protocol() if isinstance(sock, ssl.SSLSocket) else None

    def unread(self, data: bytes) -> None:
        """Put back bytes that came in with an HTTP head but belong to what follows it."""
        self._unread = data + self._unread

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if max_bytes is not None and max_bytes < 1:
            raise ValueError("max_bytes must be at least 1")
        return bytes(await self.receive_view(min(max_bytes or READ_SIZE, READ_SIZE)))

    async def receive_view(self, max_bytes: int = BULK_READ_SIZE) -> Buffer:
        if self._receiving:
            raise trio.BusyResourceError("another task is receiving from this link")
        self._receiving = True
        try:
            while True:
                if self._drained and not self._unread:
                    await wait_readable(self._descriptor())
                else:
                    await checkpoint()
                self._descriptor()
                size = min(max_bytes, self.read_size()) if self.read_size else max_bytes
                if self._unread:
                    data, self._unread = self._unread[:size], self._unread[size:]
                    return data
                if (view := self._read(_receive_buffer.view[:size])) or not self._drained:
                    return view
        finally:
            self._receiving = False

    async def wait_for_batch(self) -> None:
        if not (self._drained and self._linux_tcp):
            return
        descriptor = self._descriptor()
        linuxtcp.set_readable_at(self.socket, _BATCH_SIZE)
        try:
            with trio.move_on_after(_BATCH_TIMEOUT):
                await wait_readable(descriptor)
                self._drained = False
        finally:
            with suppress(OSError):  # it has been closed meanwhile
                linuxtcp.set_readable_at(self.socket, 1)

    def _read(self, buffer: memoryview) -> memoryview:
        """Fill `buffer` without waiting. An empty result is EOF, unless `_drained` is set."""
        size, room, sock = 0, len(buffer), self.socket
        # Each call returns one TLS record, so skip the Python wrappers of `SSLSocket.recv_into`.
        tls = getattr(sock, "_sslobj", None)
        self._drained = False
        try:
            if self._read_error:
                raise self._read_error
            for _ in range(8 + room // 4096):  # bounded, as a peer may put one byte in each record
                if size == room:
                    break
                free = buffer[size:]
                if not (count := tls.read(room - size, free) if tls else sock.recv_into(free)):
                    break
                size += count
                # After a small read, an ioctl is cheaper than another read that raises.
                is_small = size < _SMALL_READ and room > _SMALL_READ
                if is_small and _ON_LINUX and not linuxtcp.has_unread(sock):
                    self._drained = True
                    break
        except _WOULD_BLOCK:
            # Without renegotiation a read never has to wait for a write, nor a write for a read.
            self._drained = True
        except ssl.SSLEOFError:
            pass  # EOF without close_notify counts as EOF, as it does in `recv_into`
        except OSError as error:
            if not size:
                raise trio.BrokenResourceError(str(error)) from error
            self._read_error = error.with_traceback(None)  # raised by the next read
        return buffer[:size]

    def send_nowait(self, head: bytes, body: Buffer = b"") -> int:
        """Send as much of `head + body` as fits without waiting; return the number of bytes.

        A large body is not copied: only its start is joined to the head, to fill one TLS record. A
        retry of unsent bytes has no head and so is not split, which matters because OpenSSL refuses
        a retry that is shorter than the first attempt.
        """
        try:
            if len(body) <= 2 * _TLS_RECORD:
                return self._send_each(head + body)
            view, joined = memoryview(body), -len(head) % _TLS_RECORD
            # OpenSSL writes each record separately; TCP_CORK joins them into full segments.
            self._cork(True)
            sent = self._send_each(head + view[:joined], view[joined:])
            self._cork(False)
            return sent
        except OSError as error:
            self._descriptor()
            raise trio.BrokenResourceError(str(error)) from error

    def _send_each(self, *parts: Buffer) -> int:
        sent, tls = 0, getattr(self.socket, "_sslobj", None)
        send = tls.write if tls else self.socket.send  # as in `_read`, a call for each record
        try:
            for part in parts:
                view = memoryview(part)
                while view:
                    count = send(view)
                    sent += count
                    view = view[count:]
        except _WOULD_BLOCK:
            pass
        self._room -= sent
        return sent

    def send_room(self, most: int) -> int:
        if self._room < most and self._linux_tcp:
            try:
                self._room = linuxtcp.send_room(self.socket)
            except OSError:
                return most
            return min(most, self._room)
        return most

    def _cork(self, on: bool) -> None:
        if self._linux_tcp:
            linuxtcp.cork(self.socket, on)

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        """If this is cancelled, the link can only be closed. Use an `Outbox` to avoid that."""
        self._start_sending()
        try:
            await checkpoint()
            if self._sent_eof:
                raise trio.ClosedResourceError("this side of the link is closed")
            self._descriptor()
            view = memoryview(data)
            while view := view[self.send_nowait(b"", view) :]:
                await wait_writable(self.socket)
        finally:
            self._sending = False

    async def wait_send_all_might_not_block(self) -> None:
        self._start_sending()
        try:
            await wait_writable(self._descriptor())
        finally:
            self._sending = False

    async def send_eof(self) -> None:
        """Half-close a plain socket."""
        self._start_sending()
        try:
            await checkpoint()
            self._descriptor()
            if not self._sent_eof:
                self._sent_eof = True
                self.socket.shutdown(socket.SHUT_WR)
        except OSError as error:
            raise trio.BrokenResourceError(str(error)) from error
        finally:
            self._sending = False

    def has_undelivered(self) -> bool:
        return _ON_LINUX and linuxtcp.has_undelivered(self.socket)

    def is_dead(self) -> bool:
        return self._linux_tcp and linuxtcp.is_dead(self.socket)

    def probe_when_quiet(self) -> None:
        """Notice a peer that has vanished within 45 s, for a protocol that has no pings."""
        if self._linux_tcp:
            linuxtcp.probe_when_quiet(self.socket)

    def prepare_to_close(self) -> None:
        if self._linux_tcp and self.socket.fileno() >= 0:
            linuxtcp.lift_unsent_limit(self.socket)

    def stop_sending(self) -> None:
        """Half-close, with or without TLS. What is received afterwards must be discarded."""
        self._send_close_notify()
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def abort(self) -> None:
        """Close with a TCP reset, so that the peer cannot mistake partial data for complete."""
        if self.socket.fileno() >= 0:
            reset_on_close(self.socket, True)
        self.close()

    def close(self) -> None:
        if self.socket.fileno() < 0:
            return
        trio.lowlevel.notify_closing(self.socket)
        self._send_close_notify()
        self.socket.close()

    def _send_close_notify(self) -> None:
        if isinstance(self.socket, ssl.SSLSocket):
            with suppress(OSError, ValueError):
                self.socket.unwrap()  # does not wait for the peer's close_notify

    async def aclose(self) -> None:
        self.close()
        await checkpoint()

    def _start_sending(self) -> None:
        if self._sending:
            raise trio.BusyResourceError("another task is sending on this link")
        self._sending = True

    def _descriptor(self) -> int:
        if (descriptor := self.socket.fileno()) < 0:
            raise trio.ClosedResourceError("this link is closed")
        return descriptor


@contextmanager
def offering(context: ssl.SSLContext, alpn: str | None) -> Iterator[None]:
    """A TLS connection that is made from `context` within the block offers that protocol."""
    with _choosing_alpn:
        if alpn:
            context.set_alpn_protocols([alpn])
        yield


def reset_on_close(sock: socket.socket | trio.socket.SocketType, on: bool) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER.pack(on, 0))


async def connect(sock: socket.socket, address: str | tuple[str, int]) -> SocketLink:
    """Connect `sock` and take it over; it is closed on failure. Raises `OSError`."""
    with trio.socket.from_stdlib_socket(sock) as connecting:
        await connecting.connect(address)
        return take_over(connecting)


def take_over(sock: trio.socket.SocketType) -> SocketLink:
    """Move the file descriptor of a connected trio socket into a new link, which owns it."""
    return SocketLink(socket.socket(sock.family, sock.type, sock.proto, sock.detach()))
