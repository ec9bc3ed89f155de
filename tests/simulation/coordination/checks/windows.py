"""Each debounced start is in exactly one window, in order, and no window takes a start once its run has begun."""

import json

from perdure_server.core.payloads import Payload
from perdure_server.engine.commands.run_commands import Start
from tests.simulation.timeline import require


class Windows:
    def __init__(self):
        # The inputs of the starts that were given each run, in order. The latest window comes last.
        self._inputs = {}
        self._keeps_all = False

    def check(self, change):
        for command, reply in change.starts:
            if isinstance(command, Start) and command.request.pipeline.HasField("debounce"):
                self._note_start(change, command.request.pipeline, reply)

        for run in change.commit.runs.values():
            if (inputs := self._inputs.get(run.id)) is None:
                continue
            if run.window is not None:
                require(run.window.start_count == len(inputs), "a window miscounts its starts:", run.id)
                require(run.is_waiting or run.status.is_terminal, "a run began with its window open:", run.id)
            else:
                given, due = change.value(run.id, 0, Payload.INPUT), inputs if self._keeps_all else inputs[-1]
                require(given == due, "a window's input is not that of its starts:", run.id, str(given)[:200])

    def _note_start(self, change, pipeline, reply):
        rules, former = pipeline.debounce, change.before(reply.run_id)
        require(
            reply.existed == (reply.run_id in self._inputs), "a start misreports its window:", reply.run_id
        )
        inputs, self._keeps_all = self._inputs.setdefault(reply.run_id, []), rules.keep_all
        inputs.append(json.loads(pipeline.stages[0].input_json))

        is_open = former is None or (former.is_waiting and former.window is not None)
        is_open |= former is not None and former.window is not None and reply.run_id in change.rewound
        require(is_open, "a start joined a window that had closed:", reply.run_id)
        require(reply.run_id == [*self._inputs][-1], "a start joined an earlier window:", reply.run_id)
        require(len(inputs) <= (rules.count or len(inputs)), "a window has too many starts:", reply.run_id)
        change.tally["starts that joined a window"] += reply.existed
