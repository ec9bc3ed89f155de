"""`ctx.values`: an attempt's copy of the run's context, and the patch that sends its changes to the server."""

import json
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from perdure._payloads.blob import json_default
from perdure._payloads.codec import PLAIN, Codec, Packed, new_hint_tracker, pack_entry, revealed
from perdure._shared import limits, truncation, validation
from perdure._shared.errors import InvalidRequest
from perdure.v1.worker_service_pb2 import ContextPatch, Task

if TYPE_CHECKING:
    from perdure._payloads.hint_tracking import HintTracker

_to_json = json.JSONEncoder(default=json_default).encode


class Values(MutableMapping[str, Any]):
    """A mapping that decodes each value when it is first read. Only values that were read or set can have changed.

    `mask` is called with the JSON of each new secret, so that the server learns to mask it.
    """

    def __init__(self, task: Task, mask: Callable[[str], None]) -> None:
        self._task = task
        # The JSON that `rebase` recorded for each key. Changes are measured against this JSON instead of the task's.
        self._rebased: dict[str, str] = {}
        self._hint_tracker: HintTracker | None = None
        self._keys = dict.fromkeys(sorted([*task.values_json, *task.secrets_json]))
        self._secret_keys = {*task.secrets_json, *task.deleted_secrets}
        self._decoded: dict[str, Any] = {}
        self._assigned: set[str] = set()
        self._deleted: set[str] = set()

        self._mask = mask
        self._masked = set(task.secrets_json.values())

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys:
            raise KeyError(key)
        if key not in self._decoded:
            self._decoded[key] = self._decode(key, self._original(key), self._task.values_hints.get(key))
        return self._decoded[key]

    def __setitem__(self, key: str, value: Any) -> None:
        validation.check_name(key, "values: a key")
        self._keys[key] = None
        self._decoded[key] = value
        self._assigned.add(key)
        if key in self._secret_keys:
            self._mask_one(key)

    def __delitem__(self, key: str) -> None:
        del self._keys[key]
        self._decoded.pop(key, None)
        self._deleted.add(key)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return repr({key: "[REDACTED]" if key in self._secret_keys else self[key] for key in self})

    def convert(self, key: str, codec: Codec) -> Any:
        """Return the value as `codec` reads it, or None if it is absent or does not fit."""
        if key not in self._keys:
            return None
        if key in self._decoded and self._is_changed(key):
            try:
                entry = self._pack(key, self._decoded[key])
            except InvalidRequest:
                return None
        else:
            entry = Packed(self._original(key), self._task.values_hints.get(key, ""))
        return codec.convert(entry, field_of(key))

    def set_secret(self, key: str, value: Any) -> None:
        self._secret_keys.add(key)
        self[key] = revealed(value)

    def mask_secrets(self) -> None:
        """Pass each secret that was mutated in place to `mask`. Call this before any text leaves the attempt."""
        for key in self._secret_keys & self._decoded.keys():
            if not isinstance(self._decoded[key], str):
                self._mask_one(key)

    def patch(self) -> ContextPatch | None:
        """Return the changes since the attempt began or since the last `rebase`, or None if there are none."""
        deleted = sorted(self._deleted - self._keys.keys())
        changed = [key for key in self._decoded if self._is_changed(key)]
        if not deleted and not changed:
            return None

        patch, size = ContextPatch(deleted=deleted), 0
        for key in changed:
            text, hints = self._pack(key, self._decoded[key])
            size += truncation.size_of(text)
            validation.check_size(size, limits.CONTEXT_BYTES, f"the context, with {field_of(key)},")
            (patch.secrets_json if key in self._secret_keys else patch.values_json)[key] = text
            if hints:
                patch.values_hints[key] = hints
        return patch

    def apply(self, patch: ContextPatch) -> None:
        """Make the changes that an earlier attempt made."""
        self._secret_keys.update(patch.secrets_json)
        for key, text in [*patch.values_json.items(), *patch.secrets_json.items()]:
            self[key] = self._decode(key, text, patch.values_hints.get(key))
        for key in patch.deleted:
            self.pop(key, None)

    def rebase(self) -> list[str]:
        """Treat the present values as unchanged, so that the next patch contains only later changes.

        Return the keys that had changed.
        """
        changed = [key for key in self._decoded if self._is_changed(key)]
        for key in changed:
            with suppress(InvalidRequest):
                self._rebased[key] = PLAIN.encode(self._decoded[key], field_of(key))
        changed += self._deleted
        self._assigned.clear()
        self._deleted.clear()
        return changed

    def _decode(self, key: str, text: str, hints: str | None) -> Any:
        value = PLAIN.decode(text, field_of(key))
        if hints:
            self._hint_tracker = self._hint_tracker or new_hint_tracker()
            self._hint_tracker.note(value, text, hints)
        return value

    def _pack(self, key: str, value: Any) -> Packed:
        return pack_entry(value, field_of(key), self._hint_tracker)

    def _is_changed(self, key: str) -> bool:
        return key in self._assigned or self._changed_in_place(key)

    def _original(self, key: str) -> str:
        return (
            self._rebased.get(key) or self._task.values_json.get(key) or self._task.secrets_json.get(key, "")
        )

    def _changed_in_place(self, key: str) -> bool:
        """Return whether a list or dict was mutated.

        The JSON is compared, since to Python 1, 1.0 and True are equal.
        """
        if not isinstance(self._decoded[key], dict | list):
            return False
        try:
            return _to_json(self._decoded[key]) != _to_json(PLAIN.decode(self._original(key), key))
        except (TypeError, ValueError, RecursionError):
            return True

    def _mask_one(self, key: str) -> None:
        try:
            text = PLAIN.encode(self._decoded[key], field_of(key))
        except InvalidRequest:
            # `patch` will report the error. Until then, mask every string that can be found in the value.
            text = json.dumps(_strings_in(self._decoded[key]))

        if text not in self._masked and len(text) <= limits.PAYLOAD_BYTES:
            self._masked.add(text)
            self._mask(text)


def _strings_in(value: Any) -> list[str]:
    strings, unvisited, seen = [], [value], set()
    while unvisited:
        item = unvisited.pop()
        if isinstance(item, str):
            strings.append(item)
        elif isinstance(item, dict | list | tuple | set) and id(item) not in seen:
            seen.add(id(item))
            unvisited += item.values() if isinstance(item, dict) else item
    return strings


def field_of(key: str) -> str:
    return f"values[{key!r}]"
