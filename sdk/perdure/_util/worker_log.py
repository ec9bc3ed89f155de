"""The worker's own logger, and the one that a handler gets."""

import logging


class _NeverDisabled(logging.Logger):
    """`dictConfig` and `fileConfig` by default disable every logger that exists already. Levels still apply."""

    disabled = property(lambda _: False, lambda _, __: None)


log = logging.getLogger("perdure.worker")
log.__class__ = type(type(log).__name__, (_NeverDisabled, type(log)), {})
