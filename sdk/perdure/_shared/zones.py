"""Time zones, from whichever is newer: the system's files, or those of the installed `tzdata` package."""

import re
import zoneinfo
from functools import cache
from importlib import resources
from pathlib import Path
from zoneinfo import ZoneInfo

import tzdata  # type: ignore[import-untyped]

from perdure._shared.errors import InvalidRequest
from perdure._shared.validation import check_text

# The files whose first line gives the tzdata release: "tzdata.zi" on Linux, and "+VERSION" on macOS.
_VERSION_FILES = ("tzdata.zi", "+VERSION")
_VERSION = re.compile(rb"(?:# version )?([0-9]{4}[a-z]+)")


def zone(name: str) -> ZoneInfo:
    """Return the time zone with this IANA name, or UTC if the name is empty."""
    check_text(name, "timezone")
    return _load(name or "UTC")


@cache
def _load(name: str) -> ZoneInfo:
    try:
        # `ZoneInfo` prefers the system's files. It also refuses a name that would lead out of their folder.
        usual = ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise InvalidRequest(
            f"timezone must be an IANA name, such as 'Europe/Berlin', not {name!r}"
        ) from None

    packaged = resources.files(tzdata).joinpath("zoneinfo", *name.split("/"))
    if not packaged.is_file() or _system_version(name) >= tzdata.IANA_VERSION:
        return usual
    with packaged.open("rb") as file:
        return ZoneInfo.from_file(file, key=name)


def _system_version(name: str) -> str:
    """Return the tzdata release, such as "2025b", of the system's file for this zone. Empty if it is unknown."""
    folder = next((each for each in map(Path, zoneinfo.TZPATH) if (each / name).is_file()), None)
    for path in [folder / each for each in _VERSION_FILES] if folder else ():
        if path.is_file() and (found := _VERSION.match(path.read_bytes())):
            return found[1].decode()
    return ""
