"""The optional parts of a seed: product features beyond plain runs, and faults that lose committed data."""

from random import Random

_COMMON = [
    "approvals",
    "polls",
    "reruns",
    "skips",
    "pauses",
    "deletes",
    "schedules",
    "padding",
    "restores",
    "failovers",
    "pieces",
    "local_steps",
]
# These features add many runs, so only one seed in sixteen has any of them. See coordination/.
COORDINATION = ["entities", "keys", "start_signals", "debounce", "open_runs", "calls"]
FEATURES = [*_COMMON, *COORDINATION, "retention", "bursts", "streams", "routes", "blobs", "encryption"]


def choose(seed):
    """Return the features of a seed.

    They are chosen with a separate random generator, so a seed that is run with no features is not changed by
    adding one here.
    """
    random = Random(f"features of {seed}")
    share = random.choice([0.15, 0.35, 0.35, 0.7])
    chosen = [each for each in _COMMON if random.random() < (0.6 if each == "local_steps" else share)]
    if seed % 16 == 3:
        chosen += random.sample(COORDINATION, 2) + ["retention"] * (random.random() < 0.3)
        # A worker with local steps runs the calls of a burst ahead of their turn.
        chosen += ["bursts"] * ("entities" in chosen and "local_steps" in chosen)
    chosen += ["blobs"] * (seed % 32 in (3, 6)) + ["encryption"] * (seed % 7 == 0)
    return chosen + ["streams"] * (seed % 8 == 7) + ["routes"] * (seed % 16 == 10)


def coordinates(chosen):
    return any(each in COORDINATION for each in chosen)


def has_retention(chosen):
    """Retention also deletes a schedule's past ticks, which the checks of schedules need."""
    return "retention" in chosen and "schedules" not in chosen
