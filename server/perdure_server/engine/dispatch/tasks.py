"""Builds the tasks that are sent to workers.

A reply has a size limit. Each stage records the sizes of its payloads, so a reply is planned from those sizes first.
The payloads that fit are then read in one query for the whole transaction.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from perdure._shared.limits import REPLY_BYTES
from perdure._shared.truncation import size_of
from perdure.v1 import worker_service_pb2 as wire
from perdure.v1.workflow_pb2 import LocalStepTerms, Turn
from perdure_server.core import hints
from perdure_server.core.attempts import leases, tokens
from perdure_server.core.costs import LINE_COST
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import progress
from perdure_server.core.kinds.handler import HandlerKind
from perdure_server.core.model import idempotency
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.payloads import Payload, PayloadKey
from perdure_server.core.workflows import history_pages, local_terms
from perdure_server.engine.dispatch.task_requests import Queue, TaskRequest

_INPUT, _OUTPUT, _PROGRESS = Payload.INPUT.value, Payload.OUTPUT.value, Payload.PROGRESS.value

# The bytes to allow for a task's ids and names, and for the protobuf framing of one output.
_TASK_OVERHEAD = 2_400
_OUTPUT_OVERHEAD = 16
# This limit keeps a stage that reads very many outputs from delaying the commit loop for long at a time.
_OUTPUTS_PER_PAGE = 5_000


@dataclass(slots=True)
class OutputsPage:
    """One page of the outputs that a stage reads from earlier stages."""

    run_id: str
    sources: list[Stage]
    size: int
    next_token: str

    def payload_keys(self) -> list[PayloadKey]:
        return [(self.run_id, source.position, _OUTPUT) for source in self.sources]

    def outputs(self, payloads: Mapping[PayloadKey, str]) -> list[wire.StageOutput]:
        return [
            wire.StageOutput(stage=source.name, output_json=payloads[self.run_id, source.position, _OUTPUT])
            for source in self.sources
        ]


def page_of_outputs(run: Run, stage: Stage, offset: int, max_bytes: int) -> OutputsPage:
    """Plan the page of the stage's source outputs that begins at `offset` and fits in `max_bytes`."""
    if stage.sources is None:
        stage.sources = progress.sources(run, stage)

    page = OutputsPage(run.id, [], 0, "")
    for index in range(offset, len(stage.sources)):
        source = run.stages[stage.sources[index]]
        size = source.output_size + size_of(source.name) + _OUTPUT_OVERHEAD
        if page.size + size > max_bytes or len(page.sources) == _OUTPUTS_PER_PAGE:
            page.next_token = str(index)
            break
        page.sources.append(source)
        page.size += size
    return page


class TaskBatch:
    """The leases that one task request is granted in one transaction, and the tasks that describe them."""

    def __init__(self, task_request: TaskRequest) -> None:
        self.task_request = task_request
        self.size = 0
        self._grants: list[_Grant] = []
        self._free_slots = task_request.max_tasks
        self._caps = dict(task_request.handler_set.caps)
        # Maps a run's id to the index of the task that carries the run's context. Later tasks refer to that task.
        self._contexts: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._grants)

    def has_free_slot(self, queue: Queue) -> bool:
        return self._free_slots > 0 and (not self._caps or self._caps.get(queue.handler, 1) > 0)

    def try_lease(self, run: Run, stage: Stage, offer: leases.Offer, ctx: DecisionContext) -> bool:
        """Lease the stage and return True. If its task would not fit in the reply, close the batch and return False."""
        is_turn = offer.workflow or stage.workflow is not None
        with_context = not is_turn and not offer.input_only
        same_context = self._contexts.get(run.id) if with_context else None

        size = self.size + _TASK_OVERHEAD + len(run.tracestate)
        if stage.workflow is not None:
            size += sum(size_of(name) + 16 for name in (*stage.workflow.patches, *stage.workflow.published))
            size += 4 * len(stage.workflow.unmatched_names)
        elif not is_turn:
            size += stage.input_size + stage.progress_size
        if with_context and same_context is None:
            # A context of many tiny entries is up to a third larger in protobuf than as JSON.
            size += run.context_size * 4 // 3
        if self._grants and size > REPLY_BYTES:
            self._free_slots = 0
            return False

        token = leases.grant(run, stage, self.task_request.worker_id, offer, ctx)
        page: OutputsPage | history_pages.Page | None = None
        terms = None
        if stage.workflow is not None:
            if offer.local_steps and size + local_terms.MOST_BYTES < REPLY_BYTES:
                terms = local_terms.offer(run, stage, ctx)
            if terms is not None:
                size += terms.ByteSize() + terms.HasField("naming") * run.context_size * 4 // 3
            seen = (stage.workflow.consumed, len(stage.children))
            page = history_pages.page(run, stage, *seen, REPLY_BYTES - size, at_least_one=False)
            ctx.spend(len(page.drafts) * LINE_COST)
        elif with_context:
            page = page_of_outputs(run, stage, 0, REPLY_BYTES - size)
            ctx.spend(len(page.sources) * LINE_COST)
            if run.context_size and self.task_request.shares_contexts:
                self._contexts.setdefault(run.id, len(self._grants))

        self._grants.append(_Grant(run, stage, token, page, same_context, terms))
        self.size = size + (page.size if page else 0)
        self._free_slots -= 1
        if stage.handler in self._caps:
            self._caps[stage.handler] -= 1
        return True

    def payload_keys(self) -> list[PayloadKey]:
        return [key for grant in self._grants for key in grant.payload_keys()]

    def tasks(self, payloads: Mapping[PayloadKey, str], timeline: str) -> list[wire.Task]:
        return [grant.task(payloads, timeline) for grant in self._grants]


@dataclass(slots=True)
class _Grant:
    """A lease that has been granted. Its task is built once the payloads have been read."""

    run: Run
    stage: Stage
    token: tokens.Token
    # The first page of outputs or of history. It is None for a handler that reads only its input.
    page: OutputsPage | history_pages.Page | None
    # The index of an earlier task in the same reply that carries this run's context, if there is one.
    same_context: int | None
    local_steps: LocalStepTerms | None

    def payload_keys(self) -> list[PayloadKey]:
        keys, stage = self.page.payload_keys() if self.page else [], self.stage
        if stage.input_size and stage.workflow is None:
            keys.append((self.run.id, stage.position, _INPUT))
        if stage.progress_size and self.page:
            keys.append((self.run.id, stage.position, _PROGRESS))
        return keys

    def task(self, payloads: Mapping[PayloadKey, str], timeline: str) -> wire.Task:
        run, stage, lease = self.run, self.stage, self.stage.lease
        assert lease is not None

        task = wire.Task(
            lease_token=str(self.token),
            lease_seconds=round(lease.expires_at - lease.started_at, 3),
            run_id=run.id,
            stage=stage.name,
            handler=stage.handler,
            attempt=stage.attempt_count,
            lost_leases=HandlerKind.of(stage).loss_count,
            execution_id=tokens.execution_id(self.token.key, lease.tag),
            idempotency_key=idempotency.key_of(run, stage),
            leased_at=lease.started_at,
            resets=stage.resets,
            poll_count=HandlerKind.of(stage).poll_count,
        )
        if run.traceparent:
            task.traceparent, task.tracestate = run.traceparent, run.tracestate
        if lease.timeout is not None:
            task.timeout_seconds = lease.timeout
        if lease.progress_timeout is not None:
            task.progress_timeout_seconds = lease.progress_timeout
        if run.scheduled_for is not None:
            task.scheduled_for.FromDatetime(datetime.fromtimestamp(run.scheduled_for, UTC))

        if isinstance(self.page, history_pages.Page):
            self._add_turn(task.turn, self.page, payloads, timeline)
            if self.local_steps is not None:
                task.turn.local_steps.CopyFrom(self.local_steps)
                if self.local_steps.HasField("naming"):
                    self._add_context(task)
            return task

        if stage.input_size:
            task.input_json = text = payloads[run.id, stage.position, _INPUT]
            task.input_hints = hints.of(text)
        if self.page is not None:
            self._add_outputs_and_progress(task, self.page, payloads)
            self._add_context(task)
        return task

    def _add_outputs_and_progress(
        self, task: wire.Task, page: OutputsPage, payloads: Mapping[PayloadKey, str]
    ) -> None:
        run = self.run
        task.outputs.extend(page.outputs(payloads))
        task.next_page_token = page.next_token
        if self.stage.progress_size:
            task.progress_json = payloads[run.id, self.stage.position, _PROGRESS]

    def _add_context(self, task: wire.Task) -> None:
        run = self.run
        if self.same_context is not None:
            task.same_context = self.same_context
        elif run.context_size:
            secrets = run.context.secrets
            task.values_json.update(run.context.values)
            task.secrets_json.update({key: text for key, text in secrets.items() if text is not None})
            task.values_hints.update(hints.by_key(run.context.values, secrets))
            task.deleted_secrets.extend(key for key, text in secrets.items() if text is None)

    def _add_turn(
        self, turn: Turn, page: history_pages.Page, payloads: Mapping[PayloadKey, str], timeline: str
    ) -> None:
        workflow = self.stage.workflow
        assert workflow is not None
        turn.execution = f"{workflow.seed}.{workflow.history_version}.{timeline}"
        turn.last_turn = workflow.last_turn
        turn.replay_until = workflow.consumed
        turn.entry_count = (workflow.lost_turn or workflow).entry_count
        turn.step_count = len(self.stage.children)
        turn.records.extend(page.records(payloads))
        if self.stage.stop_reason is not None:
            turn.is_stopping = True
        if workflow.version > 1:
            turn.version = workflow.version
        if workflow.patches:
            turn.patches.update(workflow.patches)
        if workflow.unmatched_names:
            turn.unmatched_names.extend(workflow.unmatched_names)
        if workflow.published:
            turn.published.update(workflow.published)
