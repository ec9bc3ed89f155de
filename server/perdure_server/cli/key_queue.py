"""Reads the open runs of one key, and says which of them wait behind a run."""

from typing import NamedTuple

from perdure import Client, RunSummary
from perdure_server.cli.run_statuses import OPEN

_MOST_READ = 100


class KeyQueue(NamedTuple):
    """Some of a key's open runs. If there are too many to read, these are the newest, which the server lists first."""

    runs: list[RunSummary]
    is_whole: bool


def read_queue(client: Client, name: str, key: str) -> KeyQueue:
    """Return the run that has the key, then the runs that wait behind it, and then any that are not due yet.

    Each group is in the order in which its runs were started.
    """
    newest = client.runs(name=name, key=key, status=OPEN, limit=_MOST_READ + 1)
    runs = {run.id: run for run in newest[:_MOST_READ]}

    holder = next((run.waiting_behind for run in newest if run.waiting_behind), None)
    if holder is not None and holder not in runs:
        runs.update((run.id, run) for run in client.runs(id_prefix=holder, status=OPEN))

    def place(run: RunSummary) -> tuple[bool, bool, str]:
        return (run.is_waiting_for_turn and run.id != holder, run.waiting_behind is None, run.id)

    return KeyQueue(sorted(runs.values(), key=place), len(newest) <= _MOST_READ)


def waiting_behind(client: Client, run: RunSummary) -> KeyQueue:
    """Return the runs that wait for this run to give up its key."""
    if run.key is None or run.is_terminal or run.waiting_behind:
        return KeyQueue([], is_whole=True)
    queue = read_queue(client, run.name, run.key)
    return KeyQueue([each for each in queue.runs if each.waiting_behind == run.id], queue.is_whole)
