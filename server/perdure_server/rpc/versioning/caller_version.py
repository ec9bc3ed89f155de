"""What a caller says about its own version, which decides what the server may send to it."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from perdure._shared import limits, versions

_SDK_PATTERN = re.compile("[!-~]{1,64}")
_PROTOCOL_PATTERN = re.compile("[1-9][0-9]{0,8}")


class CallerVersion(NamedTuple):
    # The name and release of the caller's SDK, such as "go/0.1.0". Empty if the caller did not say.
    sdk: str
    protocol: int

    @property
    def workflow_rules(self) -> int:
        """The newest version of the rules for replaying workflows that the caller's SDK implements."""
        return 1 if self.protocol == 1 else limits.WORKFLOW_RULES


# The version of callers inside the server, such as the dashboard.
OWN_VERSION = CallerVersion("", versions.PROTOCOL)


def from_metadata(metadata: Mapping[str, str]) -> CallerVersion:
    """Read a call's headers. A caller that states no valid protocol version is taken to be the first release."""
    sdk, protocol = metadata.get(versions.SDK_HEADER, ""), metadata.get(versions.PROTOCOL_HEADER, "")
    return CallerVersion(
        sdk if _SDK_PATTERN.fullmatch(sdk) else "",
        int(protocol) if _PROTOCOL_PATTERN.fullmatch(protocol) else 1,
    )
