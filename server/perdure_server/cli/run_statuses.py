"""The statuses of the runs that are open, and of those that have ended."""

from perdure import RunStatus

OPEN = [status for status in RunStatus if not status.is_terminal]
ENDED = [status for status in RunStatus if status.is_terminal]
