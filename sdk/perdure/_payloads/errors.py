"""The wording of refusals, which name a path and never quote a value."""

import re
from collections.abc import Iterable

from perdure._shared.errors import InvalidRequest
from perdure._shared.truncation import cut_name

# Pydantic quotes a shortened value, and a shortened secret is one that masking can't find.
QUOTED_VALUE = re.compile(r"input_value=.*?, input_type=")

_STEPS_SHOWN = 12


class Unfit(Exception):
    """A part of a value can't travel. Each container that the error passes through adds its step to the path."""

    def __init__(self, reason: str, steps: Iterable[object] = ()) -> None:
        super().__init__(reason)
        self.steps = list(steps)

    def under(self, step: object) -> "Unfit":
        self.steps.insert(0, step)
        return self

    def refusal(self, field: str) -> InvalidRequest:
        return InvalidRequest(f"{path(field, self.steps)}: {self}")


def path(field: str, steps: Iterable[object]) -> str:
    parts = [f"[{step}]" if isinstance(step, int) else f".{cut_name(str(step), 60)}" for step in steps]
    return field + "".join(parts if len(parts) <= _STEPS_SHOWN else [*parts[:_STEPS_SHOWN], "..."])
