"""Lays out stacked bars of the runs that ended in each bucket of time. Lengths are percentages."""

from collections.abc import Iterator
from typing import NamedTuple

from perdure_server.views.fleet.activity import BucketCounts

# A bar is never shorter than this, so that one failure among thousands of runs is still visible.
_LEAST_HEIGHT = 3
_BAR_SHARE = 0.76


class Bar(NamedTuple):
    kind: str
    y: float
    height: float


class Chart:
    def __init__(self, buckets: list[BucketCounts]) -> None:
        self.buckets = buckets
        self.bucket_seconds = buckets[1].start - buckets[0].start
        self.completed, self.failed, self.cancelled = (
            sum(counts) for counts in list(zip(*buckets, strict=True))[1:]
        )
        self.peak = max(bucket.completed + bucket.failed + bucket.cancelled for bucket in buckets)
        self.bar_pitch = 100 / len(buckets)
        self.bar_width = self.bar_pitch * _BAR_SHARE

    def bars(self, bucket: BucketCounts) -> Iterator[Bar]:
        """Yield a bucket's bars from the bottom up. Failures are at the bottom, so that they are easy to compare."""
        top = 100.0
        for kind in ("failed", "cancelled", "completed"):
            if count := getattr(bucket, kind):
                height = max(count / self.peak * (100 - 2 * _LEAST_HEIGHT), _LEAST_HEIGHT)
                top -= height
                yield Bar(kind, round(top, 2), round(height, 2))
