"""The logger "perdure.worker", on which the worker reports its own events to this process's logging."""

import logging


class _NeverDisabled(logging.Logger):
    """A logger that survives `dictConfig` and `fileConfig`, which disable existing loggers. Levels still apply."""

    disabled = property(lambda _: False, lambda _, __: None)


log = logging.getLogger("perdure.worker")
log.__class__ = type(type(log).__name__, (_NeverDisabled, type(log)), {})
