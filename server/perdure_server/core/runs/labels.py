"""Changes to a run's labels after its start."""

from collections.abc import Iterable, Mapping

from perdure._shared import validation
from perdure_server.core.costs import LINE_COST
from perdure_server.core.decision import DecisionContext
from perdure_server.core.model.run import Run


def check(run: Run, labels: Mapping[str, str], deleted: Iterable[str] = ()) -> None:
    """Raise `InvalidRequest` if the run's labels would be invalid after these changes."""
    validation.check_labels(run.labels_after(_changes_after(run, labels, deleted)))


def apply(run: Run, labels: Mapping[str, str], deleted: Iterable[str], ctx: DecisionContext) -> None:
    changes = _changes_after(run, labels, deleted)
    if changes != run.label_changes:
        if run.stored_labels is None:
            run.stored_labels = run.current_labels
        # The dictionary is replaced and never changed, since workflows keep the one that they began with.
        run.label_changes = changes
        ctx.touch(run)
        ctx.spend(LINE_COST * len(changes or ()))


def _changes_after(
    run: Run, labels: Mapping[str, str], deleted: Iterable[str]
) -> dict[str, str | None] | None:
    changes = {**(run.label_changes or {}), **dict.fromkeys(deleted), **labels}
    return {key: value for key, value in changes.items() if run.labels.get(key) != value} or None
