"""How a server or a worker writes its own log."""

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
    """A record can quote users' text. Its further lines are indented, so that none can pass for a record."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(map(escaped, super().format(record).split("\n")))


class _Fallback(logging.StreamHandler[TextIO]):
    """Writes the records that no other handler writes to the terminal."""

    def filter(self, record: logging.LogRecord) -> bool:
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger is not None:
            if any(_prints(each, record) for each in logger.handlers if not isinstance(each, _Fallback)):
                return False
            logger = logger.parent if logger.propagate else None
        return True


def _prints(handler: logging.Handler, record: logging.LogRecord) -> bool:
    # Rich's handler has a console in place of a stream.
    stream = getattr(handler, "stream", None) or getattr(getattr(handler, "console", None), "file", None)
    return (
        stream in (sys.stdout, sys.stderr)
        and record.levelno >= handler.level
        and bool(handler.filter(record))
    )


def log_to_stderr(*, as_json: bool = False) -> None:
    """An app may set up logging too, before this or after. Perdure's lines reach the terminal once either way."""
    text = _TextFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s", "%Y-%m-%d %H:%M:%S")
    for_all, fallback = logging.StreamHandler(), _Fallback()
    for handler in (for_all, fallback):
        handler.setFormatter(_JsonFormatter() if as_json else text)
    logging.basicConfig(handlers=[for_all])

    logger = logging.getLogger("perdure")
    logger.addHandler(fallback)
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
