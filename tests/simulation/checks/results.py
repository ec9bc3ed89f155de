"""A workflow's stored result is the one that its stored history leads to."""

from contextlib import closing

from perdure._shared.limits import MIB
from perdure._worker.workflows.turn_results import turn_result
from perdure._workflow.instance import WorkflowInstance
from perdure_server.core.payloads import Payload
from perdure_server.core.workflows import history_pages
from perdure_server.store.queries import payload_reads, run_reads
from tests.simulation.timeline import require
from tests.simulation.workload import WORKFLOWS


def check(stored, connection, tally):
    runs = run_reads.runs(
        connection, [run_id for run_id in stored.runs if stored.stages[run_id][0].is_workflow]
    )
    run_reads.fill(connection, runs)
    for run in runs:
        for stage in run.stages.values():
            if stage.status == "COMPLETED" and stage.workflow is not None:
                kept = stored.payload(run.id, stage.position, Payload.OUTPUT)
                replayed = _replay(connection, run, stage)
                require(
                    kept == replayed, "a result does not follow from its history:", run.id, kept, replayed
                )
                tally["results replayed"] += 1


def _replay(connection, run, stage):
    page = history_pages.page(run, stage, 0, 0, MIB, at_least_one=True)
    with closing(WorkflowInstance(WORKFLOWS[stage.handler], run.id, None)) as instance:
        instance.state.replay_until = stage.workflow.consumed
        instance.state.published = stage.workflow.published
        for record in page.records(payload_reads.payloads(connection, set(page.payload_keys()))):
            if record.entry.number <= stage.workflow.consumed:
                instance.read(record)
        return turn_result(instance).turn.output_json
