"""The optional parts of a seed: product features beyond plain runs, and faults that lose committed data."""

from random import Random

FEATURES = [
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


def choose(seed):
    """Return the features of a seed.

    They are chosen with a separate random generator, so a seed that is run with no features is not changed by
    adding one here.
    """
    random = Random(f"features of {seed}")
    share = random.choice([0.15, 0.35, 0.35, 0.7])
    return [feature for feature in FEATURES if random.random() < (0.6 if feature == "local_steps" else share)]
