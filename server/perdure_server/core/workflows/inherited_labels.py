"""A run that a workflow starts inherits labels, so that limits for each customer or tenant apply to it too."""

from collections.abc import Mapping

from perdure._shared import limits
from perdure.v1 import pipeline_pb2
from perdure_server.core.graph import specs
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage


def of(run: Run, step: Stage) -> dict[str, str]:
    """Return the labels that the run was started with, and those of the step's workflow, as many as a run may have."""
    owner = run.parent_of(step)
    assert owner is not None
    return dict(sorted((run.labels | specs.read(owner.spec).labels).items())[: limits.LABELS])


def added_to(given: pipeline_pb2.Pipeline, labels: Mapping[str, str]) -> pipeline_pb2.Pipeline:
    """Return a copy of the pipeline, with as many of the inherited labels as fit beside its own."""
    inherited = [each for each in labels.items() if each[0] not in given.labels]
    pipeline = pipeline_pb2.Pipeline(labels=dict(inherited[: max(limits.LABELS - len(given.labels), 0)]))
    pipeline.MergeFrom(given)
    return pipeline
