"""Authenticates callers by their API keys, and checks their roles. The gRPC and HTTP ports both use this."""

import asyncio
import time
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from math import inf
from typing import NamedTuple

from perdure._shared.enums import Role
from perdure._shared.errors import Forbidden, Unauthorized
from perdure_server.core.api_keys import DEFAULT_APP, Key, digest_of
from perdure_server.rpc.auth.revocations import Revocations
from perdure_server.rpc.detached import detached
from perdure_server.rpc.versioning.caller_version import OWN_VERSION, CallerVersion
from perdure_server.store.database import STALE_SECONDS, Database
from perdure_server.store.queries import keys

Roles = frozenset[Role]

ADMINS = frozenset({Role.ADMIN})
OPERATORS = ADMINS | {Role.OPERATOR}
VIEWERS = OPERATORS | {Role.VIEWER}
WORKERS = ADMINS | {Role.WORKER}
EVERYONE = VIEWERS | WORKERS


class Caller(NamedTuple):
    app: str
    role: Role
    # Identifies the caller by its API key's id and its connection. When callers compete for memory, threads or the
    # commit loop, they are served round-robin by this value.
    fairness_key: Hashable
    version: CallerVersion = OWN_VERSION

    def require(self, roles: Roles, what: str) -> None:
        if self.role not in roles:
            *others, last = (role.lower() for role in Role if role in roles)
            allowed = f"{', '.join(others)} or {last}" if others else last
            raise Forbidden(
                f"{what} needs a key with the role {allowed}, and this one is {self.role.lower()}"
            )


def credential(authorization: str | bytes | None) -> str | None:
    """Return the digest of the API key in an `authorization` header, or None if there is no such header."""
    if not isinstance(authorization, str):
        return None
    scheme, _, text = authorization.partition(" ")
    return digest_of(text.strip() if scheme.lower() == "bearer" else "")


class Keyring:
    """A cache of the API keys, against which callers are authenticated. Only the event loop may use it.

    Calls make the cache reload in the background. No call is authenticated against keys that were read more than
    `STALE_SECONDS` ago, which is how a revocation reaches every server within that time.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        # The keys are read on a thread of their own, so that slow views cannot delay every call's authentication.
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="perdure-keys")
        self._by_digest: dict[str, Key] = {}
        self._revocations = Revocations()
        self._fingerprint: object = None
        # Whether this server has ever seen an API key in the database, and so requires one. It never goes back to
        # False, or restoring a backup from before the first key would let anyone in.
        self.has_had_keys = False
        self._read_at = -inf
        self._reading: asyncio.Future[None] | None = None

    async def needs_key(self) -> bool:
        await self._refresh()
        return self.has_had_keys

    async def lost_revocations(self) -> list[Key]:
        """Reload the keys, and return the revoked keys that the database shows as valid, as after a restore."""
        await asyncio.shield(self._ensure_reading())
        return self._revocations.lost

    async def identify(self, digest: str | None, peer: str, version: CallerVersion = OWN_VERSION) -> Caller:
        """Return the caller whose key has this digest, or raise `Unauthorized`.

        `peer` names the caller's connection.
        """
        if time.monotonic() - self._read_at > STALE_SECONDS / 2:
            await self._refresh()

        if self.has_had_keys and not self._by_digest:
            raise Unauthorized(
                "this server needs an API key, and its database has lost all its keys; "
                "make one with `perdure key create --db URL`"
            )
        if not self.has_had_keys and digest is None:
            return Caller(DEFAULT_APP, Role.ADMIN, ("", peer), version)
        if digest is None:
            raise Unauthorized(
                "this server needs an API key: set PERDURE_API_KEY, or pass api_key=, "
                "or send the header Authorization: Bearer KEY"
            )

        key = self._by_digest.get(digest)
        if key is None:
            raise Unauthorized("the API key is not one of this server's")
        if key.revoked_at is not None:
            raise Unauthorized("the API key has been revoked")
        return Caller(key.app, Role(key.role), (key.id, peer), version)

    def close(self) -> None:
        self._reader.shutdown(wait=False, cancel_futures=True)

    async def _refresh(self) -> None:
        """Start a reload, and wait for it only if the cached keys are too old to trust.

        Under steady load no call waits, because a reload starts when the keys are only half that old.
        """
        oldest_trusted = time.monotonic() - STALE_SECONDS
        self._ensure_reading()
        while self._read_at < oldest_trusted:
            await asyncio.shield(self._ensure_reading())

    def _ensure_reading(self) -> asyncio.Future[None]:
        if self._reading is None or self._reading.done():
            self._reading = detached(asyncio.get_running_loop().run_in_executor(self._reader, self._read))
        return self._reading

    def _read(self) -> None:
        began = time.monotonic()
        with self._database.reading() as connection:
            if (fingerprint := keys.fingerprint(connection)) != self._fingerprint:
                self._by_digest = self._revocations.correct(
                    {key.digest: key for key in keys.load(connection)}
                )
                self.has_had_keys |= bool(self._by_digest)
        self._fingerprint, self._read_at = fingerprint, began
