"""Detects that a workflow has reached its wait for a signal, from the run's summary alone."""

import time

from perdure import Client, RunSummary

# The checks are this far apart, so that they add little to the server's load.
_CHECK_INTERVAL_SECONDS = 0.25
_TIMEOUT_SECONDS = 1800


def is_suspended(run: RunSummary, steps: int) -> bool:
    """Return whether the workflow has finished `steps` steps and is waiting for its signal.

    The run then has two more stages than `steps`, and only those two are open: the workflow and its wait.
    """
    return (run.stage_count, run.open_stage_count) == (steps + 2, 2)


def wait_for_suspension(client: Client, steps: int) -> None:
    """Return once the newest run has taken this many steps and waits."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while True:
        [newest] = client.runs(limit=1)
        if is_suspended(newest, steps):
            return
        if newest.is_terminal or time.monotonic() > deadline:
            raise RuntimeError(f"a workflow did not come to its wait: {newest}")
        time.sleep(_CHECK_INTERVAL_SECONDS)
