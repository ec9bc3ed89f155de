"""Template filters that format values for people. Times are in UTC, as in `waiting_on`, unless a zone is given."""

import json
import re
from datetime import UTC, datetime
from typing import Any, NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

from perdure._shared.errors import InvalidRequest
from perdure._shared.validation import JSON_STRING
from perdure._shared.zones import zone
from perdure.v1 import policy_service_pb2
from perdure.v1.schedule_service_pb2 import Timing
from perdure_server.core.attempts.failures import max_retries
from perdure_server.core.policies.rules import Policy
from perdure_server.wording import counted, duration, policy_settings, schedule_timing

Time = Timestamp | float

# The last alternative matches a string whose closing quote was cut off.
_JSON_TOKEN = re.compile(rf'{JSON_STRING}|\[\s*\]|{{\s*}}|[\[\]{{}},:]|[^\s\[\]{{}},:"]+|".*', re.DOTALL)


class Pretty(NamedTuple):
    text: str
    is_cut: bool


def seconds(time: Time) -> float:
    """Return the seconds since the epoch, or 0 for a timestamp that is not set."""
    return time.seconds + time.nanos / 1e9 if isinstance(time, Timestamp) else time


def iso(time: Time) -> str:
    return datetime.fromtimestamp(seconds(time), UTC).isoformat()


def clock(time: Time, form: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    return datetime.fromtimestamp(seconds(time), UTC).strftime(form)


def local_clock(time: Time, timezone: str) -> str:
    """Write a time in a zone. The result is empty for UTC, or if this machine cannot write the time in that zone."""
    if timezone in ("", "UTC"):
        return ""
    try:
        return datetime.fromtimestamp(seconds(time), zone(timezone)).strftime("%Y-%m-%d %H:%M:%S %Z")
    except (InvalidRequest, OverflowError):
        return ""


def ago(time: Time, now: float) -> str:
    passed = now - seconds(time)
    if abs(passed) < 1:
        return "now"
    # With one unit, 47 hours would read as "1 d".
    length = duration(abs(passed), 2 if abs(passed) >= 3600 else 1)
    return f"{length} ago" if passed > 0 else f"in {length}"


def dollars(amount: float) -> str:
    """Keep four decimals of a small amount, since one call of a model often costs less than a cent."""
    if 0 < amount < 0.0001:
        return "<$0.0001"
    return f"${amount:,.2f}" if amount >= 1 else f"${amount:.4f}"


def byte_size(size: int) -> str:
    for power, unit in (3, "GiB"), (2, "MiB"), (1, "KiB"):
        if size >= 1024**power:
            return f"{size / 1024**power:,.1f} {unit}"
    return counted(size, "byte")


def without_middle(text: str, length: int) -> str:
    """Shorten a name by leaving out its middle, since long names tend to differ at their start or their end."""
    return text if len(text) <= length else f"{text[: length // 3]}…{text[length // 3 - length + 1 :]}"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def words(name: str) -> str:
    """Turn a name such as RETRY_SCHEDULED into "Retry scheduled"."""
    return name.replace("_", " ").capitalize()


def enum_name(message: Any, field: str) -> str:
    """Return the name of an enum field's value, without the prefix that all values of the enum share."""
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return str(values[getattr(message, field)].name).removeprefix(values[0].name.removesuffix("UNSPECIFIED"))


def timing(rule: Timing) -> str:
    at = clock(rule.at) if rule.HasField("at") else None
    return schedule_timing(cron=rule.cron, timezone=rule.timezone, at=at, every=rule.every_seconds)


def settings(message: policy_service_pb2.Policy) -> list[str]:
    policy = Policy(message)
    return policy_settings(
        open_runs=policy.open_runs,
        concurrency=policy.concurrency,
        rate=policy.rate,
        breaker=policy.breaker,
        per_label=policy.per_label,
        max_retries=None if policy.retry is None else max_retries(policy.retry),
        timeout=policy.timeout,
    )


def pretty_json(text: str, length: int) -> Pretty:
    """Indent JSON, and cut it at about `length`. The JSON is not parsed, so every number stays as it was written."""
    pretty, depth = "", 0
    for token in (found[0] for found in _JSON_TOKEN.finditer(text[:length])):
        if len(pretty) > length:
            return Pretty(pretty, True)

        depth += (token in "[{") - (token in "]}")
        new_line = "\n" + "  " * depth
        if token in "[{,":
            pretty += token + new_line
        elif token in "]}":
            pretty += new_line + token
        else:
            pretty += ": " if token == ":" else _unescaped(token)
    return Pretty(pretty, len(text) > length)


def _unescaped(token: str) -> str:
    if "\\u" not in token or not re.fullmatch(JSON_STRING, token):
        return token
    return json.dumps(json.loads(token), ensure_ascii=False)
