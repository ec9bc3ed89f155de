"""Stores the run's context as it was when each workflow began, so that every replay sees the same values.

A small context is stored with the workflow. A large context is stored once, as a numbered snapshot of the run, and
each workflow stores only the keys that have changed since. A new snapshot is made once those differences add up to
more than the size of the context.
"""

import json
from collections.abc import Iterable, Mapping

from perdure._shared import limits
from perdure.v1.workflow_pb2 import HistoryEntry
from perdure_server.core import hints
from perdure_server.core.decision import DecisionContext
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.model.workflow import Workflow
from perdure_server.core.payloads import Payload, PayloadKey

_SMALL_BYTES = 4 * limits.KIB
# The limit on the total length of `Run.changed_keys`, which is in the run's row and so is written often.
_CHANGED_KEYS_LENGTH = 2 * limits.KIB


def take(run: Run, stage: Stage, workflow: Workflow, ctx: DecisionContext) -> None:
    """Store the current context for a workflow whose history is beginning."""
    if run.context_size <= _SMALL_BYTES:
        ctx.store_for_stage(run, stage, Payload.CONTEXT, _encode(run))
        return

    changes = _encode(run, run.changed_keys or [])
    run.change_bytes += len(changes)
    if run.changed_keys is None or run.change_bytes > run.context_size:
        _make_snapshot(run, ctx)
        changes = _encode(run, [])
    workflow.snapshot = run.snapshots[-1]
    ctx.store_for_stage(run, stage, Payload.CONTEXT, changes)


def record_changed_keys(run: Run, keys: Iterable[str]) -> None:
    """Add to the keys that differ from the latest snapshot. If they are too many, `take` will make a new snapshot."""
    if run.changed_keys is not None:
        changed = list(dict.fromkeys([*run.changed_keys, *keys]))
        run.changed_keys = changed if sum(map(len, changed)) <= _CHANGED_KEYS_LENGTH else None


def payload_keys(run: Run, stage: Stage, workflow: Workflow) -> list[PayloadKey]:
    """Return the keys of the payloads that make up the workflow's starting context, in the order for `restore`."""
    own = [(run.id, stage.position, Payload.CONTEXT.value)] if workflow.context_size else []
    return own if workflow.snapshot is None else [(run.id, workflow.snapshot, Payload.SNAPSHOT.value), *own]


def restore(entry: HistoryEntry, keys: Iterable[PayloadKey], payloads: Mapping[PayloadKey, str]) -> None:
    """Fill the starting context into a history's first entry, applying each payload on top of the previous one."""
    fields = (entry.started.values_json, entry.started.secrets_json, entry.started.values_hints)
    for key in keys:
        # The first release stored only the values and the secrets.
        stored = json.loads(payloads[key])
        changed_keys = stored[3] if len(stored) > 3 else ()
        for field, entries in zip(fields, stored, strict=False):
            for changed in changed_keys:
                field.pop(changed, None)
            field.update(entries)


def _make_snapshot(run: Run, ctx: DecisionContext) -> None:
    """Store the context as a new snapshot, and delete the snapshots that no workflow uses."""
    number = run.snapshots[-1] + 1 if run.snapshots else 1
    in_use = {stage.workflow.snapshot for stage in run.stages.values() if stage.workflow is not None}
    for unused in set(run.snapshots) - in_use:
        ctx.changes.dropped_snapshots[run.id, unused] = run.context_size

    run.snapshots = [*filter(in_use.__contains__, run.snapshots), number]
    run.changed_keys, run.change_bytes = [], 0
    ctx.store((run.id, number, Payload.SNAPSHOT.value), _encode(run))


def _encode(run: Run, only: list[str] | None = None) -> str:
    """Return the context, or only the given keys, as a JSON list of values, secrets, hints and those keys."""
    values, secrets = run.context.values, run.context.secrets
    if only is not None:
        values = {key: values[key] for key in only if key in values}
        secrets = {key: secrets[key] for key in only if key in secrets}
    present = {key: text for key, text in secrets.items() if text is not None}
    return json.dumps([values, present, hints.by_key(values, present), only or []], ensure_ascii=False)
