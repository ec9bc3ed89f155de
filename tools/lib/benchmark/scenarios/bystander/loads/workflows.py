"""Loads of workflows that could store or copy more than their work needs."""

from lib.benchmark.handlers import counted_text
from lib.benchmark.scenarios.bystander import handlers
from lib.benchmark.scenarios.bystander.harness import Harness
from lib.benchmark.scenarios.bystander.loads.pipelines import independent
from perdure import Pipeline

_TABLES_OF_A_RUN = ("stages", "attempts", "payloads", "signals", "logs")


async def entity(harness: Harness, events: int) -> None:
    """A workflow that reads signals of 20 KB, logs a line for each, and often continues as new."""
    harness.add_worker()
    run = await harness.client.start(handlers.entity, events)

    async with harness.measuring() as metrics:
        for _ in range(events):
            await run.signal("event", counted_text(0, 20_000))
        await harness.until_stages(1, "WAITING_FOR_APPROVAL")

    rows = (
        harness.sql(f"SELECT count(*) FROM perdure_{table} WHERE run_id = '{run.id}'")
        for table in _TABLES_OF_A_RUN
    )
    metrics["kept_rows"] = sum(rows)


async def large_context(harness: Harness, stages: int) -> None:
    """Workflow stages that are all leased at once, in a run with a context of 950 KB that is not ASCII."""
    await _run(harness, independent(stages, handlers.empty_workflow, values={"text": "я" * 475_000}))


async def context_copies(harness: Harness, children: int) -> None:
    """A workflow with many child workflows, in a run whose context is 1,800 bytes times the number of children.

    If the server stored a copy of the context for each child, storage would grow with the square of the size.
    """
    values = {"text": counted_text(0, children * 1800)}
    await _run(harness, Pipeline("parent", values=values).stage("parent", handlers.gather_children, children))


async def inherited_secrets(harness: Harness, runs: int) -> None:
    """A workflow that replaces a secret before each run that it starts."""
    await _run(harness, Pipeline("dispatcher").stage("dispatcher", handlers.renew_and_start, runs))


async def compensation(harness: Harness, children: int) -> None:
    """A workflow that cancels its children, and then runs a compensating step for each."""
    harness.add_worker("--cached-workflows", 5000)
    run = await harness.client.start(handlers.saga, children)
    await harness.until_stages(children + 1, "WAITING_FOR_SIGNAL")

    before = harness.stored_mb()
    async with harness.measuring() as metrics:
        await run.signal("abort")
        await run.result()
    metrics["stored_mb"] = harness.stored_mb() - before


async def _run(harness: Harness, pipeline: Pipeline) -> None:
    harness.add_worker()
    before = harness.stored_mb()
    async with harness.measuring() as metrics:
        await (await harness.client.start(pipeline)).result()
    metrics["stored_mb"] = harness.stored_mb() - before
