"""Builds the tasks that workers get. Sizes are known beforehand, so only payloads that fit are read."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from perdure._limits import size_of
from perdure.v1 import worker_service_pb2 as wire
from perdure_server.core import graph, tokens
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


def size_without_outputs(run: Run, stage: Stage) -> int:
    # On the wire, a context of many tiny entries is up to a third larger than as JSON.
    return _TASK_OVERHEAD + stage.input_size + stage.progress_size + run.context_size * 4 // 3


@dataclass(slots=True)
class Grant:
    run: Run
    stage: Stage
    token: tokens.Token
    page: OutputsPage
    size: int

    def payload_keys(self) -> list[PayloadKey]:
        keys = self.page.payload_keys()
        if self.stage.input_size:
            keys.append((self.run.id, self.stage.position, _INPUT))
        if self.stage.progress_size:
            keys.append((self.run.id, self.stage.position, _PROGRESS))
        return keys

    def task(self, payloads: Mapping[PayloadKey, str]) -> wire.Task:
        run, stage, lease = self.run, self.stage, self.stage.lease
        assert lease is not None

        return wire.Task(
            lease_token=str(self.token),
            lease_seconds=round(lease.expires_at - lease.started_at, 3),
            run_id=run.id,
            stage=stage.name,
            handler=stage.handler,
            input_json=payloads.get((run.id, stage.position, _INPUT)),
            attempt=stage.attempt_count,
            execution_id=tokens.execution_id(*self.token.key),
            idempotency_key=tokens.idempotency_key(run, stage),
            values_json=run.context.values,
            secrets_json={key: text for key, text in run.context.secrets.items() if text is not None},
            deleted_secrets=[key for key, text in run.context.secrets.items() if text is None],
            outputs=self.page.outputs(payloads),
            next_page_token=self.page.next_token,
            progress_json=payloads.get((run.id, stage.position, _PROGRESS)),
            timeout_seconds=lease.timeout,
            progress_timeout_seconds=lease.progress_timeout,
            scheduled_for=None
            if run.scheduled_for is None
            else datetime.fromtimestamp(run.scheduled_for, UTC),
        )
