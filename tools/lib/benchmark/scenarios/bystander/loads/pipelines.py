"""The pipelines that several loads start."""

from collections.abc import Mapping
from typing import Any

from perdure import Handler, Pipeline, Stage


def independent(
    stages: int,
    handler: Handler[Any, Any] | str = "unserved",
    input: object = None,
    values: Mapping[str, object] | None = None,
) -> Pipeline:
    """Stages that are all ready from the start. By default no worker serves them."""
    items = (Stage(f"item-{number}", handler, input, depends_on=[]) for number in range(stages))
    return Pipeline("independent", values=values).add(*items)


def waiting() -> Pipeline:
    """A run whose result is the payload of the signal `result`."""
    return Pipeline("waiting").wait_for_signal("result")
