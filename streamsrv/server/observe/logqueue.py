"""Writing the server's own log from a thread, so that a stuck stderr never blocks the loop."""

import logging
import os
import select
import threading
from queue import SimpleQueue

from streamsrv.common import limits
from .logformat import JsonFormatter, TextFormatter

MAX_BACKLOG = 1 * limits.MiB
_MAX_MESSAGE = 4096  # characters; a message may quote a user's text
_CLOSE_TIMEOUT = 1


class LogQueue(logging.Handler):
    """Hands lines to a thread that writes them to `fd`, and drops them when that falls behind.

    The `logging` module owns it, and closes it when the process exits. `dropped` only grows.
    """

    def __init__(self, fd: int) -> None:
        super().__init__()
        self.dropped = 0
        self._fd = fd
        self._lines: SimpleQueue[bytes | None] = SimpleQueue()
        self._queued = self._written = 0  # bytes; only `emit` adds to one, and the thread the other
        self._writer = threading.Thread(target=self._write_all, daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if len(message := record.getMessage()) > _MAX_MESSAGE:
                record.msg, record.args = f"{message[:_MAX_MESSAGE]} [cut]", None
            line = self.format(record).encode(errors="backslashreplace") + b"\n"
        except Exception:
            return self.handleError(record)
        if self._queued - self._written > MAX_BACKLOG:
            self.dropped += 1
        else:
            self._queued += len(line)
            self._lines.put(line)

    def close(self) -> None:
        self._lines.put(None)
        self._writer.join(_CLOSE_TIMEOUT)
        super().close()

    def _write_all(self) -> None:
        while line := self._lines.get():
            self._written += len(line)
            while line:
                try:
                    line = line[os.write(self._fd, line) :]
                except BlockingIOError:  # whoever shares the descriptor has made it non-blocking
                    select.select([], [self._fd], [])
                except OSError:
                    self.dropped += 1
                    break


def configure_logging(log_format: str, level: str, fd: int) -> LogQueue:
    handler = LogQueue(fd)
    handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("streamsrv").setLevel(level.upper())
    logging.captureWarnings(True)
    return handler
