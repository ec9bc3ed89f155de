"""Helpers for tests.

`Environment` runs an app on a virtual clock, so a month-long run takes a moment. `make_context` lets a test call
one handler directly. `replay` checks workflows against a recorded history.
"""

from perdure._local.replay import replay
from perdure.testing._context import RecordingContext, make_context
from perdure.testing._environment import AsyncEnvironment, Environment

__all__ = ["AsyncEnvironment", "Environment", "RecordingContext", "make_context", "replay"]
