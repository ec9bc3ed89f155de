"""`workflow.values`: a workflow's copy of the run's context.

Each write is checked at once, while the code can still catch the error. Checksums of the written values are stored,
so that a replay which computes a different value stalls the workflow.
"""

import json
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from perdure._context.values import Values, field_of
from perdure._payloads.codec import PLAIN, quick_json
from perdure._shared import limits, truncation, validation
from perdure._shared.errors import HistoryMismatch, InvalidRequest
from perdure.v1.worker_service_pb2 import Task

_MAX_CHECKSUMS = 32
# The codec's check that a value can be stored is slow. A changed value whose JSON is larger than this gets
# the check only if that JSON contains one of `_SIGNS_OF_REFUSAL`: a NaN, an infinity, a masked secret or deep nesting.
_INSPECTED_BYTES = 4 * limits.KIB
_SIGNS_OF_REFUSAL = (b"NaN", b"Infinity", b'"**********"', b"]" * 50, b"}" * 50, b"]}" * 25)
# The bytes that the server counts for each key besides its text: two quotes, a colon and a comma.
_ENTRY_OVERHEAD = 4


class WorkflowValues(Values):
    def __init__(self, snapshot: Task, mask: Callable[[str], None], on_write: Callable[[], None]) -> None:
        super().__init__(snapshot, mask)
        self._on_write = on_write
        # By key: the checksums of the written values that a replay is to compare. Secrets have none.
        self.checksums: dict[str, int] = {}
        # The JSON of each value as it was when it was last checked.
        self._checked = {key: self._original(key).encode() for key in self}
        self._size = sum(map(self._size_of, self._checked))
        # The bytes that each key's hints add to the context's size. This is 0 for a large value that skipped
        # the codec's check, since its hints were not computed.
        self._hint_sizes = {key: _size_of_hints(key, hints) for key, hints in snapshot.values_hints.items()}
        self._size_of_hints = sum(self._hint_sizes.values())
        # The keys of the mutable values that the code has fetched or set, and so could change in place.
        self._mutable: dict[str, None] = {}
        # The code has fetched or set a mutable value since the last `check`.
        self.is_touched = False

    def __getitem__(self, key: str) -> Any:
        self._note_use(key, value := super().__getitem__(key))
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        validation.check_name(key, "values: a key")
        self._accept(key, value)
        super().__setitem__(key, value)
        self._on_write()
        self._note_use(key, value)

    def __delitem__(self, key: str) -> None:
        super().__delitem__(key)
        self._on_write()
        self._size -= self._size_of(key)
        self._size_of_hints -= self._hint_sizes.pop(key, 0)
        del self._checked[key]
        self._mutable.pop(key, None)

    def check(self) -> None:
        """If a value was mutated so that it can't be stored, undo the change and raise `InvalidRequest`."""
        self.is_touched = False
        for key in self._mutable:
            try:
                self._accept(key, self._decoded[key])
            except InvalidRequest:
                self._decoded[key] = PLAIN.decode(self._checked[key].decode(), field_of(key))
                raise

    def rebase(self) -> list[str]:
        changed = super().rebase()
        for key in changed:
            if key in self._secret_keys:
                self.checksums.pop(key, None)
            elif key in self.checksums or len(self.checksums) < _MAX_CHECKSUMS:
                self.checksums[key] = self._checksum(key)
        return changed

    def check_replay(self, workflow: str, published: Mapping[str, int]) -> None:
        """Raise `HistoryMismatch` unless the values have the `published` checksums. Call this after `rebase`."""
        for key in sorted(published):
            if self._checksum(key) != published[key]:
                raise HistoryMismatch(
                    f"workflow {workflow!r} now gives workflow.{field_of(key)} another value than this run "
                    "published; if the code has changed, keep the old path with workflow.patched, and if the "
                    "value comes from outside, get it from a handler"
                )
        self.checksums = dict(published)

    def _changed_in_place(self, key: str) -> bool:
        """Look at models, sets and other objects too, since the code keeps what it assigned in an earlier turn."""
        value = self._decoded[key]
        if isinstance(value, dict | list) or key not in self._mutable or key not in self._rebased:
            return super()._changed_in_place(key)
        try:
            return PLAIN.encode(value, field_of(key)) != self._rebased[key]
        except InvalidRequest:
            # `check` reports this error, and undoes the change.
            return False

    def _note_use(self, key: str, value: Any) -> None:
        if value is None or isinstance(value, str | int | float):
            self._mutable.pop(key, None)
        else:
            self._mutable[key], self.is_touched = None, True

    def _accept(self, key: str, value: Any) -> None:
        """Check that the value can be stored and that the context stays within its limits, and record its new size."""
        data = quick_json(value)
        if data is not None and data == self._checked.get(key):
            return
        hints = ""
        if data is None or len(data) <= _INSPECTED_BYTES or any(sign in data for sign in _SIGNS_OF_REFUSAL):
            text, hints = self._pack(key, value)
            data = text.encode()

        size = self._size - self._size_of(key) + truncation.size_of(key) + len(data) + _ENTRY_OVERHEAD
        validation.check_size(size, limits.CONTEXT_BYTES, f"the context, with {field_of(key)},")
        own_hints = _size_of_hints(key, hints)
        all_hints = self._size_of_hints - self._hint_sizes.get(key, 0) + own_hints
        field = f"the context, with {field_of(key)} and its hints,"
        validation.check_size(size + all_hints, limits.HINTED_CONTEXT_BYTES, field)
        self._checked[key], self._size = data, size
        self._hint_sizes[key], self._size_of_hints = own_hints, all_hints

    def _size_of(self, key: str) -> int:
        return (
            truncation.size_of(key) + len(self._checked[key]) + _ENTRY_OVERHEAD if key in self._checked else 0
        )

    def _checksum(self, key: str) -> int:
        """Return the checksum of the value at the last `rebase`. The order of a mapping's keys does not affect it."""
        if key not in self:
            return 0
        return zlib.crc32(json.dumps(json.loads(self._original(key) or "null"), sort_keys=True).encode())


def _size_of_hints(key: str, hints: str) -> int:
    return truncation.size_of(key) + len(hints) + _ENTRY_OVERHEAD if hints else 0
