"""A call to a run is delivered once and gets one answer, which is its own and never changes."""

import json

from perdure_server.core.payloads import Payload
from tests.simulation.timeline import require


class Calls:
    def __init__(self):
        # By a call's run, name and id: its number. By its run and number: its state and its answer's payload.
        self._numbers = {}
        self._answers = {}

    def check(self, change):
        stored = change.stored
        for (run_id, number), signal in change.commit.signals.items():
            if signal.call is None:
                continue
            first = self._numbers.setdefault((run_id, signal.name, signal.id), number)
            require(first == number, "a call was delivered twice:", run_id, signal.id)
            if signal.call != "OPEN" or (run_id, number) in self._answers:
                answer = (signal.call, stored.payload(run_id, number, Payload.ANSWER) or "")
                change.tally[f"calls answered as {signal.call}"] += (run_id, number) not in self._answers
                first = self._answers.setdefault((run_id, number), answer)
                require(first == answer, "a call has two answers:", run_id, signal.id, first, answer)

        for (run_id, number, kind), text in change.commit.payloads.items():
            if kind == Payload.ANSWER:
                require(
                    text == self._answers[run_id, number][1], "a call has two answers:", run_id, number, text
                )

        for run in change.commit.runs.values():
            count = sum(signal.call == "OPEN" for signal in stored.signals[run.id].values())
            require(count == run.open_call_count, "a run miscounts its open calls:", run.id, count)
            require(not (count and run.status.is_terminal), "an ended run has a call with no answer:", run.id)
        for run, taken in change.completed():
            if run.name == "counter" and run.id not in change.rewound:
                self._check_replies(run, taken)
                change.tally["counters that continued as new"] += len(taken) >= 2

    def check_answer(self, request, outcome):
        """Check what a caller is told, at the moment that the engine says it."""
        if outcome.state == "OPEN":
            return
        number = self._numbers.get((request.run_id, request.name, request.id))
        kept = self._answers.get((request.run_id, number))
        is_own = (outcome.number, (outcome.state, outcome.text)) == (number, kept)
        require(is_own, "a caller got another answer than its call has:", request.id, outcome, number, kept)
        if outcome.state in ("REPLIED", "REFUSED"):
            require(request.payload_json in outcome.text, "a call got another's reply:", request.id, outcome)

    def _check_replies(self, run, taken):
        # A workflow that is rerun may send its message again, which requests.py allows for.
        calls = [mark for mark in taken if not mark.startswith("request")]
        require(len(set(calls)) == len(calls), "a run's code read a call twice:", run.id, taken)
        for (run_id, _), (state, text) in self._answers.items():
            if run_id == run.id and state == "REPLIED":
                mark, place = json.loads(text)
                require(
                    taken[place - 1 : place] == [mark], "a reply came from a turn that was lost:", text, taken
                )
