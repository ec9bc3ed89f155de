"""Changes to a run's context, and the secrets that views must mask."""

from collections.abc import Iterable

from perdure._shared import limits, validation
from perdure._shared.errors import InvalidRequest
from perdure._shared.truncation import quoted, size_of
from perdure.v1.worker_service_pb2 import ContextPatch
from perdure_server.core import hints
from perdure_server.core.costs import LINE_COST
from perdure_server.core.decision import DecisionContext
from perdure_server.core.model.run import Run
from perdure_server.core.workflows import snapshots

# Two quotes, a colon and a comma: the context is measured as one JSON object.
_ENTRY_OVERHEAD = 4


def check(run: Run, patch: ContextPatch | None) -> None:
    """Raise `InvalidRequest` if the patch is invalid, or `TooLarge` if the context would exceed its limit."""
    if patch is None:
        return

    for field, entries in (("values", patch.values_json), ("secrets", patch.secrets_json)):
        for key, text in entries.items():
            validation.check_name(key, f"{field}: a key")
            validation.check_json(text, f"{field}[{quoted(key)}]", limits.CONTEXT_BYTES)
    for key, hinted in patch.values_hints.items():
        hints.check_characters(hinted, f"values[{quoted(key)}]")

    for key in patch.secrets_json:
        if key in patch.values_json:
            raise InvalidRequest(f"the key {quoted(key)} is in both values and secrets")

    writes = _writes(patch)
    if (size := _size_after(run, writes)) > limits.CONTEXT_BYTES:
        hinted_keys = hints.by_key({**run.context.values, **run.context.secrets, **writes})
        size_of_hints = sum(_entry_size(key, hinted) for key, hinted in hinted_keys.items())
        validation.check_size(size - size_of_hints, limits.CONTEXT_BYTES, "the context")
        validation.check_size(size, limits.HINTED_CONTEXT_BYTES, "the context, with its hints,")


def apply(run: Run, patch: ContextPatch | None, ctx: DecisionContext) -> None:
    """Apply a patch that has passed `check`."""
    if patch is None:
        return

    context, writes = run.context, _writes(patch)
    run.context_size = _size_after(run, writes)
    mask_patch(run, patch, ctx)
    snapshots.record_changed_keys(run, writes)

    for key, text in writes.items():
        if key in patch.secrets_json or key in context.secrets:
            context.values.pop(key, None)
            context.secrets[key] = text
        elif text is not None:
            context.values[key] = text
        elif context.values.pop(key, None) is None:
            continue
        ctx.changes.context_keys.add((run.id, key))
        run.context_changed_in = run.next_version
        ctx.touch(run)
        ctx.spend(LINE_COST + len(text or ""))


def mask_patch(run: Run, patch: ContextPatch | None, ctx: DecisionContext) -> None:
    """Mask the secrets in a patch. Even a patch that is not applied needs this, since logs may contain its secrets."""
    if patch is None:
        return

    overwritten = (text for key, text in patch.values_json.items() if key in run.context.secrets)
    mask(run, [*patch.secrets_json.values(), *overwritten], ctx)


def mask(run: Run, secrets_json: Iterable[str], ctx: DecisionContext) -> None:
    """Record secrets that views of this run must hide."""
    for text in secrets_json:
        ctx.changes.masks.add((run.id, text))
        ctx.spend(LINE_COST + len(text))


def _writes(patch: ContextPatch) -> dict[str, str | None]:
    """Return the patch's new values by key, with None for each deleted key."""
    writes = {**dict.fromkeys(patch.deleted), **patch.values_json, **patch.secrets_json}
    for key, hinted in patch.values_hints.items():
        if text := writes.get(key):
            writes[key] = hints.attach(text, hinted)
    return writes


def _size_after(run: Run, writes: dict[str, str | None]) -> int:
    size = run.context_size
    for key, text in writes.items():
        # The key of a deleted secret is still kept, and still sent to workers.
        absent = "" if key in run.context.secrets else None
        before = run.context.values.get(key) or run.context.secrets.get(key)
        size += _entry_size(key, text or absent) - _entry_size(key, before or absent)
        size += _entry_size(key, hints.of(text) or None) - _entry_size(key, hints.of(before) or None)
    return size


def _entry_size(key: str, text: str | None) -> int:
    return 0 if text is None else size_of(key) + size_of(text) + _ENTRY_OVERHEAD
