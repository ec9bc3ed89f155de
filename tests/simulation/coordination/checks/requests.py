"""Each request that a workflow makes of another run takes effect once, and its step gets that run's own outcome."""

import json
from collections import defaultdict

from perdure_server.core.payloads import Payload
from tests.simulation.timeline import require


class Requests:
    def __init__(self):
        # By the mark of a request: the id of the run that makes it, and the signals or the runs that it has made.
        self._senders = {}
        self._effects = defaultdict(set)
        self._cancelled = set()
        # Each result that a run has had, as a pair of the run's id and the JSON.
        self._results = set()

    def check(self, change):
        for run in change.new_runs():
            if run.name.startswith("envoy"):
                for _, mark in change.value(run.id, 0, Payload.INPUT)["requests"]:
                    # A start can be repeated once its first run has been deleted.
                    self._senders[mark], self._effects[mark] = (
                        None if mark in self._senders else run.id,
                        set(),
                    )
            elif run.name == "errand":
                self._note_effect(change, run.labels["mark"], run.id)
        for run_id, number in change.commit.signals:
            if (run_id, number, Payload.SIGNAL.value) in change.commit.payloads:
                self._note_effect(change, str(change.value(run_id, number, Payload.SIGNAL)), (run_id, number))

        for run in change.commit.runs.values():
            if run.status in ("CANCELLING", "CANCELLED"):
                self._cancelled.add(run.id)
            if run.status == "COMPLETED":
                self._results.add(
                    (run.id, json.dumps(change.value(run.id, run.result_position, Payload.OUTPUT)))
                )
        for run, seen in change.completed():
            if run.name.startswith("envoy") and run.id not in change.rewound:
                for kind, mark, ending, output in seen:
                    if ending == "output" and self._senders[mark]:
                        self._check_output(change, run, kind, mark, output)

    def _note_effect(self, change, mark, effect):
        if sender := self._senders.get(mark):
            self._effects[mark].add(effect)
            is_once = len(self._effects[mark]) == 1 or sender in change.rewound
            require(is_once, "a workflow's request took effect twice:", mark, sorted(self._effects[mark]))

    def _check_output(self, change, run, kind, mark, output):
        effects = self._effects[mark]
        match kind:
            case "signal":
                is_right = bool(effects)
            case "call":
                is_right = bool(effects) and output[0] == mark
            case "result":
                is_right = (
                    change.value(run.id, 0, Payload.INPUT)["run"],
                    json.dumps(output),
                ) in self._results
            case "cancel":
                is_right = effects == {output} and output in self._cancelled
            case _:
                is_right = effects == {output} and any(run_id == output for run_id, _ in self._results)
        require(
            is_right, "a workflow's request had no effect, or another's output:", run.id, kind, mark, output
        )
        change.tally["requests between runs"] += 1
