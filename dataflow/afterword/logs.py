"""Log formats that exclude user content, and rate limiting for warnings that repeat during an outage."""

import logging
import sys
import threading
import time
import traceback
from datetime import UTC, datetime
from typing import Final, override

import msgspec

_MIN_WARNING_INTERVAL_S: Final = 30

_logger = logging.getLogger(__name__)


class RateLimitedLogger:
    """Forwards at most one warning every `_MIN_WARNING_INTERVAL_S` to `logger`, and drops the rest."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._suppress_until_s = 0.0

    def warning(self, message: str, error: BaseException | None = None) -> None:
        """Log `message` with the traceback of `error`, unless the previous warning is too recent."""
        if (now_s := time.monotonic()) >= self._suppress_until_s:
            self._suppress_until_s = now_s + _MIN_WARNING_INTERVAL_S
            self._logger.warning(message, exc_info=error)


class _TextFormatter(logging.Formatter):
    """Formats log records for a terminal."""

    @override
    def format(self, record: logging.LogRecord) -> str:
        """Return the time, level and message of `record`, or `afterword: message` for a fatal error."""
        message = _format_message(record)
        if record.levelno == logging.CRITICAL:
            return f"afterword: {message}"
        return f"{self.formatTime(record, '%Y-%m-%dT%H:%M:%S%z')} {record.levelname} {message}"


class _JsonFormatter(logging.Formatter):
    """Formats log records for Cloud Logging."""

    @override
    def format(self, record: logging.LogRecord) -> str:
        """Return `record` as one line of JSON, with the field names of Cloud Logging's structured logs."""
        entry = {
            "severity": record.levelname,
            "message": _format_message(record).encode(errors="backslashreplace").decode(),
            "time": datetime.fromtimestamp(record.created, UTC),
            "logger": record.name,
        }
        return msgspec.json.encode(entry).decode()


def configure_text_logging() -> None:
    """Write the process's logs to stderr as plain text."""
    _install_root_handler(_TextFormatter())


def configure_json_logging() -> None:
    """Write the process's logs, and the uncaught exceptions of every thread, to stderr as JSON Lines."""
    _install_root_handler(_JsonFormatter())
    sys.excepthook = lambda _type, error, _traceback: _logger.critical("crashed", exc_info=error)
    threading.excepthook = lambda args: _logger.error("a thread crashed", exc_info=args.exc_value)


def _install_root_handler(formatter: logging.Formatter) -> None:
    """Replace the root logger's handlers with one that writes to stderr through `formatter`."""
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    handler.addFilter(_is_safe_to_log)
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("afterword").setLevel(logging.INFO)


def _is_safe_to_log(record: logging.LogRecord) -> bool:
    """Return True if `record` is from Afterword, or is a library's warning or error.

    A library can lower its logger's level, as with ANTHROPIC_LOG=debug, and then logs complete requests.
    """
    return record.levelno >= logging.WARNING or record.name.partition(".")[0] == "afterword"


def _format_message(record: logging.LogRecord) -> str:
    """Return the message of `record`, followed by the traceback and type of its exception, if any.

    The exception's message is omitted, because it might quote a prompt or a key.
    """
    if not (error := record.exc_info and record.exc_info[1]):
        return record.getMessage()
    stack = "".join(traceback.format_tb(error.__traceback__))
    return f"{record.getMessage()}\nTraceback (most recent call last):\n{stack}{type(error).__name__}"
