"""The logger behind `ctx.log` and `workflow.log`."""

import logging
from collections.abc import Callable
from typing import Any

_FORMATTER = logging.Formatter()


class AttemptLogger(logging.Logger):
    """Passes each line to `write`, which sends it to the server.

    No line reaches this process's own logging, because only the server masks secrets.
    """

    def __init__(self, name: str, write: Callable[[str, int, float], None]) -> None:
        super().__init__(name, logging.DEBUG)
        self._write = write

    def isEnabledFor(self, level: int) -> bool:
        return level >= self.level

    def findCaller(self, *_: Any, **__: Any) -> tuple[str, int, str, None]:
        return "", 0, "", None

    def handle(self, record: logging.LogRecord) -> None:
        try:
            message = _FORMATTER.format(record)
        except Exception as error:
            template = record.msg if isinstance(record.msg, str) else type(record.msg).__name__
            message = f"{template} (could not be formatted: {type(error).__name__})"
        self._write(message, record.levelno, record.created)
