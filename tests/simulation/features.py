"""The parts of the product that a seed uses, beyond starting, signalling, pausing and cancelling runs."""

from random import Random

FEATURES = ["approvals", "polls", "reruns", "skips", "pauses", "deletes", "schedules"]


def choose(seed):
    """The choice has its own random numbers, so a seed that is played with no features stays as it is."""
    random = Random(f"features of {seed}")
    share = random.choice([0.15, 0.35, 0.35, 0.7])
    return [feature for feature in FEATURES if random.random() < share]
