"""The versions that a client or a worker sends with every call, and that the server gives in `GetServerInfo`.

docs/reference/protocol.md has the rules by which different releases work together.
"""

# The release of this package. A test checks that it equals the versions in pyproject.toml and the other SDKs.
RELEASE = "0.2.0"

# What this release understands of the protocol. Raise it when a reply gains something that an older caller would
# misread, such as a new status, or when an existing request field gains a meaning that an older server would ignore.
#   1: the first release, whose callers and servers state no version.
#   2: workflow rules 2, local steps, `seen_version`, exception classes in `Retry.on`, keys, calls, entities, and
#      the refusal of unknown fields.
PROTOCOL = 2

SDK_HEADER = "perdure-sdk"
PROTOCOL_HEADER = "perdure-protocol"

METADATA = ((SDK_HEADER, f"python/{RELEASE}"), (PROTOCOL_HEADER, str(PROTOCOL)))
