"""What the command line and the dashboard both do to text for people."""

import re

# These could hide text, or make it read backwards.
_DECEPTIVE = "\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff"
_LAYOUT = "\t\n\r\u2028\u2029"

UNPRINTABLE = re.compile(f"[{_DECEPTIVE}]")
UNPRINTABLE_IN_A_LINE = re.compile(f"[{_DECEPTIVE}{_LAYOUT}]")


def spelled_out(character: re.Match[str]) -> str:
    return ascii(character[0])[1:-1]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
