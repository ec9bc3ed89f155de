import pytest

from perdure_server import wording


@pytest.mark.parametrize(
    ("seconds", "measured", "compact", "exact"),
    [
        (0.25, "250 ms", "0.2s", "0.25 s"),
        (1.25, "1.2 s", "1.2s", "1.25 s"),
        (12, "12 s", "12s", "12 s"),
        (60, "1 min", "1m00s", "1 min"),
        (90.5, "1 min 30 s", "1m30s", "90.5 s"),
        (3601, "1 h", "1h00m", "1 h 1 s"),
        (2 * 86400 + 3 * 3600 + 60, "2 d 3 h", "2d3h", "2 d 3 h 1 min"),
    ],
)
def test_the_three_ways_to_write_a_duration(seconds, measured, compact, exact):
    assert wording.duration(seconds) == measured
    assert wording.compact_duration(seconds) == compact
    assert wording.exact_duration(seconds) == exact


def test_shortened_text_stays_within_its_length():
    assert [wording.shortened(text, 6) for text in ("abcdef", "abcdefg")] == ["abcdef", "abc..."]
