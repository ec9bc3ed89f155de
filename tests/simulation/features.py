"""What a seed has beyond plain runs and their faults: more parts of the product, and a database that goes back."""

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
]


def choose(seed):
    """The choice has its own random numbers, so a seed that is played with no features stays as it is."""
    random = Random(f"features of {seed}")
    share = random.choice([0.15, 0.35, 0.35, 0.7])
    return [feature for feature in FEATURES if random.random() < share]
