"""Writing the server's own log from a thread, so that a stuck stderr never blocks the loop."""

import logging
import os
import select
import threading
from contextlib import suppress
from queue import Full, Queue

from .logformat import JsonFormatter, TextFormatter

MAX_LINES = 4096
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
        self._lines: Queue[bytes | None] = Queue(MAX_LINES)
        self._writer = threading.Thread(target=self._write_all, daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if len(message := record.getMessage()) > _MAX_MESSAGE:
                record.msg, record.args = f"{message[:_MAX_MESSAGE]} [cut]", None
            self._lines.put_nowait(self.format(record).encode(errors="backslashreplace") + b"\n")
        except Full:
            self.dropped += 1
        except Exception:
            self.handleError(record)

    def close(self) -> None:
        with suppress(Full):
            self._lines.put(None, timeout=_CLOSE_TIMEOUT)
            self._writer.join(_CLOSE_TIMEOUT)
        super().close()

    def _write_all(self) -> None:
        while line := self._lines.get():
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
