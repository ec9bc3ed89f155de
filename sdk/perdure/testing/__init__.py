"""Test a month-long process in a blink, or one handler by itself."""

from perdure._local.replay import replay
from perdure.testing._context import RecordingContext, make_context
from perdure.testing._environment import AsyncEnvironment, Environment

__all__ = ["AsyncEnvironment", "Environment", "RecordingContext", "make_context", "replay"]
