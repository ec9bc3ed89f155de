"""How a workflow's step gets its name and its idempotency key. A worker derives both for a step that it runs itself."""

import hashlib
from collections.abc import Iterable

from perdure._shared import limits

_SUFFIX_LENGTH = len("#1000000")
_PLACE_LENGTH = 64


def stem_of(wanted_name: str) -> str:
    """Return the name that the code gave a step, cut so that there is room for a suffix."""
    return wanted_name[: limits.NAME_LENGTH - _SUFFIX_LENGTH]


def name_of(stem: str, suffix: int) -> str:
    return stem if suffix == 1 else f"{stem}#{suffix}"


def stored_place(place: str) -> str:
    return place[:_PLACE_LENGTH]


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def stage_key(prefix: str, target: str, place: str) -> str:
    return digest(f"{prefix}\n{target}\n{place}")


def idempotency_key(run_id: str, stage_key: str, completions: int) -> str:
    return f"{run_id}-{stage_key}-{completions}"


def signal_target(names: Iterable[str]) -> str:
    """Return the target of a wait for these signals. The order of the names does not matter."""
    return " | ".join(sorted(names))
