"""Keeps other processes from calling an embedded server."""

import secrets
from collections.abc import Mapping

from perdure._shared.errors import Unauthorized
from perdure._shared.private_servers import HEADER


def require(secret: str, metadata: Mapping[str, str]) -> None:
    """Refuse a call whose metadata lacks the secret."""
    if not secrets.compare_digest(metadata.get(HEADER, "").encode(errors="replace"), secret.encode()):
        raise Unauthorized(
            "this server is embedded in another program, and serves that program alone; "
            'to let others in, pass listen="127.0.0.1:7420" to perdure.embedded'
        )
