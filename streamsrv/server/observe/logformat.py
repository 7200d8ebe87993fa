"""The server's own log: one line for each record, as text or as JSON."""

import json
import logging
from datetime import UTC, datetime


class TextFormatter(logging.Formatter):
    """Formats a record as time, level and message, with control characters escaped."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        # Messages quote users' text, which must not start a line or drive the terminal.
        text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in record.message)
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname:<7} {text}"


class JsonFormatter(logging.Formatter):
    """Formats a record as one JSON object."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)
