"""A step that workflow code has started, and its comparison with the step that the history recorded."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from perdure._payloads.codec import PLAIN, Codec
from perdure._shared.errors import InvalidRequest
from perdure._shared.limits import NUMBER_PLACEHOLDERS
from perdure.v1 import workflow_pb2 as wire

_PLACEHOLDER = re.compile(r"\[REDACTED(?:-[0-9]+)?\]")
_SHOWN_LENGTH = 120

# The kinds of step that only someone outside the workflow can end.
EXTERNAL_WAITS = (wire.STEP_KIND_SIGNAL, wire.STEP_KIND_APPROVAL)

KIND_WORDS: dict[int, str] = {
    wire.STEP_KIND_HANDLER: "a call of",
    wire.STEP_KIND_SLEEP: "a sleep",
    wire.STEP_KIND_SIGNAL: "a wait for signal",
    wire.STEP_KIND_APPROVAL: "approval",
    wire.STEP_KIND_START: "the start of",
    wire.STEP_KIND_REQUEST: "the request",
}


@dataclass(slots=True)
class PendingStep:
    """A step that is yet to be matched with the history, or sent to the server.

    `target` is the name of its handler, signal, approval or pipeline.
    """

    number: int
    kind: int
    target: str
    new: wire.NewStep
    input_codec: Codec = PLAIN

    def __str__(self) -> str:
        return describe(self.kind, self.target)

    def difference(self, recorded: wire.RecordedStep) -> str | None:
        """Describe how this step differs from the recorded step, or return None if they match. Options are ignored."""
        if self.kind != recorded.kind or _first_difference(recorded.target, self.target, ""):
            return f"the code now asks for {self}"

        before, now = recorded.input_json or "null", self.new.stage.input_json or "null"
        if before != now:
            return _first_difference(self._read(before), self._read(now), "its input")
        if recorded.input_hints and recorded.input_hints != self.new.stage.input_hints:
            return self._other_class(before, recorded.input_hints, self.new.stage.input_hints)
        return None

    def _other_class(self, text: str, *hints: str) -> str | None:
        """Describe a change of the input's class, since two members of a union can have the same JSON."""
        with suppress(InvalidRequest):
            before, now = (type(self.input_codec.decode(text, "input", each)) for each in hints)
            if before is not now:
                return f"its input was a {before.__name__} and is now a {now.__name__}"
        return None

    def _read(self, text: str) -> Any:
        """Parse an input through the present annotation, so that a new field with a default is no difference."""
        with suppress(InvalidRequest):
            text = self.input_codec.encode(self.input_codec.decode(text, "input", rules=1), "input")
        return json.loads(text)


def describe(kind: int, target: str) -> str:
    return f"{KIND_WORDS[kind]} {target!r}" if target else KIND_WORDS[kind]


def _first_difference(before: Any, now: Any, path: str) -> str | None:
    if isinstance(before, dict) and isinstance(now, dict):
        pairs = [(before.get(key, ...), now.get(key, ...), f"{path}.{key}") for key in {**before, **now}]
    elif isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        pairs = [
            (old, new, f"{path}[{index}]") for index, (old, new) in enumerate(zip(before, now, strict=True))
        ]
    elif (
        (before == now and isinstance(before, bool) == isinstance(now, bool))
        or _is_placeholder_for(before, now)
        or _is_placeholder_for(now, before)
    ):
        return None
    else:
        return f"{path} was {_show(before)} and is now {_show(now)}"
    return next(filter(None, (_first_difference(*pair) for pair in pairs)), None)


def _is_placeholder_for(masked: Any, other: Any) -> bool:
    """Return whether `masked`, from an exported history, may be `other` with its secrets replaced by placeholders."""
    if isinstance(masked, int | float) and isinstance(other, int | float):
        return _is_placeholder(masked) and not _is_placeholder(other)
    if not isinstance(masked, str) or len(shown := _PLACEHOLDER.split(masked)) == 1:
        return False
    if not isinstance(other, str):
        return not any(shown)
    return other.startswith(shown[0]) and other.endswith(shown[-1]) and all(piece in other for piece in shown)


def _is_placeholder(number: float) -> bool:
    return NUMBER_PLACEHOLDERS.start <= number < NUMBER_PLACEHOLDERS.stop


def _show(value: Any) -> str:
    """Format a value for a message. A long value is left out, since the server could not mask a shortened secret."""
    if value is ...:
        return "absent"
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _SHOWN_LENGTH else f"a {type(value).__name__} of {len(text)} characters"
