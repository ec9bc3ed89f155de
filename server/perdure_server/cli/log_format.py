"""How a server or a worker writes its own log."""

import json
import logging
from datetime import UTC, datetime

from perdure_server.cli.output import plain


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
        return "\n  ".join(map(plain, super().format(record).split("\n")))


def log_to_stderr(*, as_json: bool = False) -> None:
    handler = logging.StreamHandler()
    text = _TextFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s", "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(_JsonFormatter() if as_json else text)
    logging.basicConfig(handlers=[handler])
    logging.getLogger("perdure").setLevel(logging.INFO)
