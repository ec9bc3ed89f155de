"""Sets up the log of a server or worker process, as text or as JSON lines."""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import TextIO

from perdure_server.cli.render.output import escaped


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _TextFormatter(logging.Formatter):
    """Indents every line of a record but the first, so that users' text in a message can't imitate a new record."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(map(escaped, super().format(record).split("\n")))


class _FallbackHandler(logging.StreamHandler[TextIO]):
    """Writes a record to stderr only if no other logging handler will write it to stdout or stderr."""

    def filter(self, record: logging.LogRecord) -> bool:
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger is not None:
            if any(
                _writes_to_terminal(each, record)
                for each in logger.handlers
                if not isinstance(each, _FallbackHandler)
            ):
                return False
            logger = logger.parent if logger.propagate else None
        return True


def _writes_to_terminal(handler: logging.Handler, record: logging.LogRecord) -> bool:
    # Rich's handler has a console in place of a stream.
    stream = getattr(handler, "stream", None) or getattr(getattr(handler, "console", None), "file", None)
    return (
        stream in (sys.stdout, sys.stderr)
        and record.levelno >= handler.level
        and bool(handler.filter(record))
    )


def log_to_stderr(*, as_json: bool = False) -> None:
    """Send log records to stderr.

    The user's app may configure logging too, before or after this call. In both cases each of Perdure's records is
    printed exactly once.
    """
    text = _TextFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s", "%Y-%m-%d %H:%M:%S")
    root_handler, fallback = logging.StreamHandler(), _FallbackHandler()
    for handler in (root_handler, fallback):
        handler.setFormatter(_JsonFormatter() if as_json else text)
    logging.basicConfig(handlers=[root_handler])

    logger = logging.getLogger("perdure")
    logger.addHandler(fallback)
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
