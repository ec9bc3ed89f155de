"""Builds the tasks that workers get. Sizes are known beforehand, so only payloads that fit are read."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from perdure._limits import size_of
from perdure.v1 import worker_service_pb2 as wire
from perdure.v1.workflow_pb2 import Turn
from perdure_server.core import graph, history, tokens
from perdure_server.core.model import Run, Stage
from perdure_server.core.moment import Payload, PayloadKey

_INPUT, _OUTPUT, _PROGRESS = Payload.INPUT.value, Payload.OUTPUT.value, Payload.PROGRESS.value

# Room for a task's ids and names, and for the framing of one output.
_TASK_OVERHEAD = 2_400
_OUTPUT_OVERHEAD = 16


@dataclass(slots=True)
class OutputsPage:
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


def page_of_outputs(run: Run, stage: Stage, offset: int, room: int) -> OutputsPage:
    if stage.sources is None:
        stage.sources = graph.sources(run, stage)

    page = OutputsPage(run.id, [], 0, "")
    for index in range(offset, len(stage.sources)):
        source = run.stages[stage.sources[index]]
        size = source.output_size + size_of(source.name) + _OUTPUT_OVERHEAD
        if page.size + size > room:
            page.next_token = str(index)
            break
        page.sources.append(source)
        page.size += size
    return page


def least_size(run: Run, stage: Stage, offer: wire.HandlerOffer) -> int:
    """What its task takes, without the part that can be paged."""
    if stage.workflow is not None or offer.workflow:
        return _TASK_OVERHEAD + (
            sum(size_of(name) + 16 for name in stage.workflow.patches) if stage.workflow else 0
        )
    # On the wire, a context of many tiny entries is up to a third larger than as JSON.
    return _TASK_OVERHEAD + stage.input_size + stage.progress_size + run.context_size * 4 // 3


class Grant:
    """A lease that was just granted, and the task that will tell of it."""

    def __init__(self, run: Run, stage: Stage, token: tokens.Token, room: int) -> None:
        self._run, self._stage, self._token = run, stage, token
        self.page: OutputsPage | history.Page
        if stage.workflow is None:
            self.page = page_of_outputs(run, stage, 0, room)
        else:
            seen = (stage.workflow.consumed, len(stage.children))
            self.page = history.page(run, stage, *seen, room, at_least_one=False)

    def payload_keys(self) -> list[PayloadKey]:
        keys, stage = self.page.payload_keys(), self._stage
        if stage.input_size and stage.workflow is None:
            keys.append((self._run.id, stage.position, _INPUT))
        if stage.progress_size:
            keys.append((self._run.id, stage.position, _PROGRESS))
        return keys

    def task(self, payloads: Mapping[PayloadKey, str]) -> wire.Task:
        run, stage, lease = self._run, self._stage, self._stage.lease
        assert lease is not None
        is_turn = isinstance(self.page, history.Page)

        return wire.Task(
            lease_token=str(self._token),
            lease_seconds=round(lease.expires_at - lease.started_at, 3),
            run_id=run.id,
            stage=stage.name,
            handler=stage.handler,
            attempt=stage.attempt_count,
            execution_id=tokens.execution_id(*self._token.key),
            idempotency_key=tokens.idempotency_key(run, stage),
            timeout_seconds=lease.timeout,
            progress_timeout_seconds=lease.progress_timeout,
            scheduled_for=None
            if run.scheduled_for is None
            else datetime.fromtimestamp(run.scheduled_for, UTC),
            **(self._for_turn(payloads) if is_turn else self._for_handler(payloads)),
        )

    def _for_handler(self, payloads: Mapping[PayloadKey, str]) -> dict[str, Any]:
        assert isinstance(self.page, OutputsPage)
        run, secrets = self._run, self._run.context.secrets
        return {
            "input_json": payloads.get((run.id, self._stage.position, _INPUT)),
            "progress_json": payloads.get((run.id, self._stage.position, _PROGRESS)),
            "values_json": run.context.values,
            "secrets_json": {key: text for key, text in secrets.items() if text is not None},
            "deleted_secrets": [key for key, text in secrets.items() if text is None],
            "outputs": self.page.outputs(payloads),
            "next_page_token": self.page.next_token,
        }

    def _for_turn(self, payloads: Mapping[PayloadKey, str]) -> dict[str, Any]:
        workflow = self._stage.workflow
        assert workflow is not None and isinstance(self.page, history.Page)
        turn = Turn(
            execution=f"{workflow.seed}.{workflow.epoch}",
            last_turn=workflow.last_turn,
            replay_until=workflow.consumed,
            entry_count=workflow.entry_count,
            step_count=len(self._stage.children),
            records=self.page.records(payloads),
            patches=workflow.patches,
        )
        return {"turn": turn}
