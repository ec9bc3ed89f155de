"""The W3C trace context that a run is started with. An invalid header is dropped, and never refuses the run."""

import re

_TRACEPARENT = re.compile("[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_PRINTABLE = re.compile("[\t -~]*")
# The W3C standard sets these three limits.
_STATE_LENGTH, _LONG_ENTRY_LENGTH, _MAX_ENTRIES = 512, 128, 32


def sanitize(traceparent: str, tracestate: str) -> tuple[str, str]:
    """Return the two headers as a run stores them. Both are dropped if `traceparent` is invalid."""
    if not _TRACEPARENT.fullmatch(traceparent):
        return "", ""
    return traceparent, _shortened(tracestate)


def _shortened(tracestate: str) -> str:
    """Drop whole entries until the rest fit: first the long ones and then the others, each from the end."""
    entries = tracestate.split(",", _MAX_ENTRIES)[:_MAX_ENTRIES]
    entries = [each for each in entries if len(each) <= _STATE_LENGTH and _PRINTABLE.fullmatch(each)]
    while len(",".join(entries)) > _STATE_LENGTH:
        long = [index for index, entry in enumerate(entries) if len(entry) > _LONG_ENTRY_LENGTH]
        del entries[long[-1] if long else -1]
    return ",".join(entries)
