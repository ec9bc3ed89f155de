"""The worker's own logger, and the one that a handler gets."""

import logging
from collections.abc import Callable
from typing import Any

_FORMATTER = logging.Formatter()


class _NeverDisabled(logging.Logger):
    """`dictConfig` and `fileConfig` by default disable every logger that exists already. Levels still apply."""

    disabled = property(lambda _: False, lambda _, __: None)


log = logging.getLogger("perdure.worker")
log.__class__ = type(type(log).__name__, (_NeverDisabled, type(log)), {})


class AttemptLogger(logging.Logger):
    """Its lines go to the server alone, where secrets are masked, and not to this process's logging."""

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
