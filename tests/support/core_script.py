"""Runs the commands of a scenario against the pure core, and describes what each command changed.

`tests/unit/core/scenarios/README.md` defines the commands. This module stands in for the engine: it keeps the
clock and the payloads, fires timers, and gives each decision a fresh write set.
"""

import json
from random import Random

from perdure import PerdureError
from perdure.v1.pipeline_pb2 import Pipeline, Stage
from perdure.v1.run_pb2 import Error
from perdure.v1.worker_service_pb2 import Notes, Result, TurnResult
from perdure_server.core.attempts import leases, results
from perdure_server.core.changes import Changes
from perdure_server.core.decision import DecisionContext
from perdure_server.core.ids import Ids
from perdure_server.core.model import idempotency
from perdure_server.core.payloads import Payload
from perdure_server.core.policies.rules import Policies
from perdure_server.core.rerun import reruns, skipping
from perdure_server.core.runs import control, starting, timers
from perdure_server.core.waits import approvals, signal_delivery
from perdure_server.core.workflows import history

START = 1_000_000.0
LEASE_SECONDS = 30


class Script:
    def __init__(self):
        random = Random(0)
        self.ctx = DecisionContext(START, random, Ids(random), LEASE_SECONDS, 0, Policies())
        self.runs = []
        self.payloads = {}
        self.workflow_handlers = set()
        # By stage and attempt number: the lease token, and how many history entries the worker was sent.
        self.attempts = {}
        self.key_numbers = {}
        # The last line that was traced for each run and stage, and the last entries of each history.
        self.shown = {}
        self.histories = {}
        self.trace = []

    def execute(self, line):
        """Run one command, and return the lines of its trace."""
        command, *arguments = line.split()
        self.trace = []
        try:
            getattr(self, f"do_{command}")(*arguments)
        except PerdureError as error:
            message = str(error)
            for number, run in enumerate(self.runs, 1):
                message = message.replace(run.id, str(number))
            self.trace.append(f"refused: {message}")
        self.commit()
        return self.trace or ["nothing changes"]

    # The commands of a client or an operator.

    def do_start(self, *words):
        delay = float(words[0].removeprefix("delay=")) if words[0].startswith("delay=") else 0
        stages = self.definitions(words[1:] if delay else words)
        starting.start("app", Pipeline(name="p", stages=stages, delay_seconds=delay), self.ctx)

    def do_signal(self, name, payload):
        self.trace.append(f"answer: {signal_delivery.deliver(self.runs[0], name, payload, '', self.ctx)}")

    def do_approve(self, name):
        approvals.decide(self.runs[0], name, "", "", self.ctx, approved=True)

    def do_reject(self, name):
        approvals.decide(self.runs[0], name, "", "no", self.ctx, approved=False)

    def do_pause(self):
        control.pause(self.runs[0], self.ctx)

    def do_resume(self):
        control.resume(self.runs[0], self.ctx)

    def do_cancel(self, *words):
        control.cancel(self.runs[0], self.ctx, force="--force" in words)

    def do_skip(self, name):
        skipping.skip(self.runs[0], name, self.ctx)

    def do_rerun(self, *words):
        name = next((word for word in words if word != "--force"), "")
        reruns.rerun(self.runs[0], name, self.ctx, force="--force" in words)

    def do_advance(self, seconds):
        end = self.ctx.now + float(seconds)
        while due := [each for each in self.stages() if each[1].due_at is not None and each[1].due_at <= end]:
            run, stage = min(due, key=lambda each: each[1].due_at)
            self.ctx.now = max(self.ctx.now, stage.due_at)
            self.trace.append(f"at {self.ctx.now - START:.4g} the timer of {self.label(run, stage)} fires")
            timers.wake(run, stage, self.ctx)
            self.commit()
        self.ctx.now = end
        self.trace.append(f"the time is {end - START:g}")

    # The commands of a worker.

    def do_lease(self, name=None):
        queued = [each for each in self.stages() if each[1].queued_at is not None]
        if name is not None:
            queued = [each for each in queued if self.label(*each) == name]
        if queued:
            self.grant(*min(queued, key=lambda each: each[1].queued_at))
        else:
            self.trace.append("no task")

    def do_heartbeat(self, name, progress=""):
        run, token, _ = self.attempt(name)
        leases.renew(run, token, Notes(progress_json=progress), self.ctx)

    def do_spawn(self, name, *words):
        run, token, _ = self.attempt(name)
        results.spawn(run, token, self.definitions(words), Notes(), self.ctx)

    def do_succeed(self, name, output="null"):
        self.report(name, success={"output_json": output})

    def do_append(self, name, *words):
        self.report(name, success={"append": self.definitions(words)})

    def do_fail(self, name, code=""):
        self.report(name, failure={"code": code})

    def do_release(self, name):
        self.report(name, released={})

    def do_turn(self, name, action="wait", *words):
        run, token, seen = self.attempt(name)
        turn = TurnResult(consumed=seen)
        match action:
            case "ask" | "compensate":
                is_cleanup = action == "compensate"
                for stage in self.definitions(words):
                    turn.steps.add(entry=seen, stage=stage, cleanup=is_cleanup, may_compensate=is_cleanup)
            case "start":
                pipeline = Pipeline(name="p", stages=self.definitions(words[1:]))
                turn.steps.add(entry=seen, stage=Stage(name=words[0]), start_run=pipeline)
            case "drop":
                turn.cancels.add(step=run.stage_named(words[0]).step.number, entry=seen)
            case "return":
                turn.output_json = words[0]
            case "raise":
                turn.failure.SetInParent()
                turn.failed_at = int(words[0]) if words else 0
            case "cancelled":
                turn.cancelled.SetInParent()
            case "continue":
                turn.continue_input_json = words[0]
            case _:
                assert action == "wait", f"a turn cannot {action}"
        self.report(f"{name.partition('@')[0]}@{token.attempt}", turn=turn)

    # What the commands share.

    def definitions(self, words):
        return [self.definition(word) for word in words]

    def definition(self, word):
        name, _, text = word.partition(":")
        options = dict(option.partition("=")[::2] for option in text.split(",") if option)
        fields = {"name": name}
        timeout = {"timeout_seconds": float(options.pop("timeout"))} if "timeout" in options else {}
        if "sleep" in options:
            fields["sleep_seconds"] = float(options.pop("sleep"))
        elif "signal" in options:
            fields["wait_for_signal"] = {"signal": options.pop("signal"), **timeout}
        elif options.pop("approval", None) is not None:
            fields["approval"] = timeout
        elif "poll" in options:
            fields |= {"handler": name, "poll": {"interval_seconds": float(options.pop("poll")), **timeout}}
        else:
            fields |= {"handler": options.pop("handler", name), **timeout}

        for option, value in options.items():
            match option:
                case "after":
                    fields["depends_on"] = value.split("+")
                case "parallel":
                    fields["depends_on"] = []
                case "retries":
                    fields["retry"] = {"max_retries": int(value), "jitter": False}
                case "progress_timeout":
                    fields["progress_timeout_seconds"] = float(value)
                case "workflow":
                    self.workflow_handlers.add(fields["handler"])
                case _:
                    fields[option] = True
        return Stage(**fields)

    def stages(self):
        return [(run, stage) for run in self.runs for stage in run.stages.values()]

    def label(self, run, stage):
        number = self.runs.index(run) + 1
        return stage.name if number == 1 else f"{number}/{stage.name}"

    def grant(self, run, stage):
        offer = leases.Offer(workflow=stage.handler in self.workflow_handlers)
        token = leases.grant(run, stage, "worker", offer, self.ctx)
        self.attempts[stage, token.attempt] = (run, token, stage.workflow and stage.workflow.entry_count)
        line = f"attempt {self.label(run, stage)}@{token.attempt} is leased"
        if not stage.is_workflow:
            key = idempotency.key_of(run, stage)
            line += f" with key {self.key_numbers.setdefault(key, len(self.key_numbers) + 1)}"
        self.trace.append(line)

    def attempt(self, name):
        """Return the run, token and entry count of `STAGE@N`, or of a stage's latest attempt, leasing it if READY."""
        label, _, number = name.partition("@")
        [(run, stage)] = [each for each in self.stages() if self.label(*each) == label]
        if not number and stage.status == "READY":
            assert stage.queued_at is not None, f"no worker can lease {label} yet"
            self.grant(run, stage)
            self.shown.pop(stage)
            self.trace_history(run, stage)
        return self.attempts[stage, int(number or stage.attempt_count)]

    def report(self, name, **outcome):
        run, token, _ = self.attempt(name)
        results.report(run, token, Result(**outcome), "digest", self.ctx)
        record = self.ctx.changes.attempts.get(token.key)
        if record is None or record.result_digest is None:
            self.trace.append("the result is discarded")
        elif record.complaint:
            self.trace.append(f"the result is invalid: {record.complaint}")

    # The trace.

    def commit(self):
        """Apply the write set as the engine would, and trace everything that differs from before."""
        changes, self.ctx.changes = self.ctx.changes, Changes()
        self.payloads |= {key: self.payloads[copy.original] for key, copy in changes.copies.items()}
        self.payloads |= changes.payloads
        for run in changes.runs.values():
            run.version += 1
            if run not in self.runs:
                self.runs.append(run)

        for run, stage, attempt in changes.ended:
            self.trace.append(f"attempt {self.label(run, stage)}@{attempt.number} ends {attempt.outcome}")
        for run, stage in self.stages():
            if self.show(stage, f"{self.label(run, stage)}: {self.describe(run, stage)}"):
                assert stage in changes.stages, f"{stage.name} changed, but its row would not be written"
        for stage, run in changes.stages.items():
            if stage.removed:
                self.show(stage, f"{self.label(run, stage)}: removed")
        if changes.dropped_stages:
            self.trace.append(f"deleted steps: {len(changes.dropped_stages)}")
        for run, stage in self.stages():
            self.trace_history(run, stage)
        for number, run in enumerate(self.runs, 1):
            unread = f", unread signals: {run.unread_count}" if run.unread_count else ""
            pending = ", rerun pending" if run.pending_rerun is not None else ""
            self.show(run, f"run {number}: {run.status}{unread}{pending}")

    def show(self, subject, line):
        """Trace the line unless it is the last one traced for this run or stage. Return whether it was traced."""
        if self.shown.get(subject) == line:
            return False
        self.shown[subject] = line
        self.trace.append(line)
        return True

    def describe(self, run, stage):
        parts = [stage.status.value]
        if stage.status == "READY" and stage.queued_at is None:
            parts.append("not queued")
        if stage.status == "FAILED":
            parts.append(Error.FromString(stage.error).code)
        if stage.status == "COMPLETED" and stage.approval is None:
            output = json.loads(self.payloads[run.id, stage.position, Payload.OUTPUT])
            run_names = {each.id: f"the id of run {number}" for number, each in enumerate(self.runs, 1)}
            if output is not None:
                parts.append(f"output {run_names.get(output) or json.dumps(output)}")
        if stage.status.is_terminal and stage.lease is not None:
            parts.append("handler still running")
        if stage.stop_reason is not None and not stage.status.is_terminal:
            parts.append(f"stopping for {stage.stop_reason}")
        if stage.due_at is not None:
            parts.append(f"timer at {stage.due_at - START:.4g}")
        return ", ".join(parts)

    def trace_history(self, run, stage):
        entries = []
        for number in range(1, stage.workflow.entry_count + 1 if stage.workflow else 0):
            step = history.step_of(run, stage, number)
            entries.append(
                f"{step.name} {step.status}" if step else "started" if number == 1 else "cancelled"
            )

        before, self.histories[stage] = self.histories.get(stage, []), entries
        kept = max(count for count in range(len(entries) + 1) if entries[:count] == before[:count])
        prefix = f"history of {self.label(run, stage)}:"
        if kept < len(before):
            self.trace.append(f"{prefix} rewound to entry {kept}" if kept else f"{prefix} cleared")
        self.trace += [f"{prefix} {number}. {entry}" for number, entry in enumerate(entries[kept:], kept + 1)]
