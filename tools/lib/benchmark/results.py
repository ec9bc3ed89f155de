"""The types of a scenario's results."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

# One round's figures, keyed by subject and metric.
Samples = dict[tuple[str, str], float]


@dataclass(frozen=True)
class Figure:
    """One quantity, with a sample from each round."""

    subject: str
    metric: str
    samples: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def over(self, other: "Figure") -> "Figure":
        """Return this figure divided by `other`.

        The ratio is taken round by round, so that a drift in the machine's speed cancels out.
        """
        ratios = [ours / theirs for ours, theirs in zip(self.samples, other.samples, strict=True)]
        return Figure(f"{self.subject} / {other.subject}", self.metric, ratios)


def figures_of(rounds: Sequence[Samples]) -> list[Figure]:
    return [Figure(*label, [samples[label] for samples in rounds]) for label in rounds[0]]


def ratio_of(rounds: Sequence[Samples], metric: str, subject: str, baseline: str) -> Figure:
    one, other = (
        Figure(name, metric, [each[name, metric] for each in rounds]) for name in (subject, baseline)
    )
    return one.over(other)


def samples_for(subject: str, **metrics: float) -> Samples:
    return {(subject, metric): sample for metric, sample in metrics.items()}


@dataclass(frozen=True)
class Result:
    workload: str
    figures: list[Figure]
    ratios: list[Figure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Lines that a text report shows in place of the figures, where those are too many to list.
    summary: list[str] = field(default_factory=list)
