"""Stores the chunks that a workflow's own code emits, and withdraws them if the code is rewound.

The code emits only on history entries that no accepted turn has seen. A rewind makes it see some entries anew, so each
entry records where its chunks begin.
"""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

from perdure.v1.worker_service_pb2 import NewChunk
from perdure_server.core.decision import DecisionContext
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.model.workflow import Workflow
from perdure_server.core.runs import streams
from perdure_server.core.workflows import history


def store(
    run: Run, stage: Stage, workflow: Workflow, chunks: Sequence[NewChunk], ctx: DecisionContext
) -> None:
    for entry, of_entry in groupby(chunks, attrgetter("entry")):
        first = streams.append(run, stage, list(of_entry), ctx)
        if (child := history.step_of(run, stage, entry)) and child.step:
            child.step.first_chunk_on_entry = child.step.first_chunk_on_entry or first
            ctx.touch(run, child)
        elif entry == workflow.cancel_entry:
            workflow.first_chunk_on_cancel = workflow.first_chunk_on_cancel or first


def withdraw_from(run: Run, stage: Stage, workflow: Workflow, entry: int, ctx: DecisionContext) -> None:
    """Withdraw the chunks of this entry and of the later ones. The caller then writes the workflow's steps."""
    offsets = [stage.first_chunk] if entry <= 1 else []
    if workflow.cancel_entry >= entry:
        offsets.append(workflow.first_chunk_on_cancel)
        workflow.first_chunk_on_cancel = 0
    for _, step in run.steps_of(stage):
        if step.entry >= entry:
            offsets.append(step.first_chunk_on_entry)
            step.first_chunk_on_entry = 0
    streams.withdraw(run, stage, min(filter(None, offsets), default=0), ctx)
