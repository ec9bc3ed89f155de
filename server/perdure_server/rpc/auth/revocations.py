"""A server's memory of revoked keys, which outlasts a restore or a failover of its database."""

from collections.abc import Mapping
from dataclasses import replace

from perdure_server.core.api_keys import Key

# The most revocations to remember for keys that are no longer in the database.
_MOST_ABSENT = 10_000


class Revocations:
    def __init__(self) -> None:
        # The time at which each key was revoked, by its digest.
        self._times: dict[str, float] = {}
        # The revoked keys that the database showed as valid when it was last read.
        self.lost: list[Key] = []

    def correct(self, stored: Mapping[str, Key]) -> dict[str, Key]:
        """Remember which of the stored keys are revoked, and return all the stored keys by digest.

        A key that is remembered as revoked is returned as revoked, even if the database now shows it as valid.
        """
        times = self._times
        times |= {digest: key.revoked_at for digest, key in stored.items() if key.revoked_at is not None}

        # A revocation is remembered even if its key is gone from the database, since a restore empties the table
        # before it puts the keys back.
        absent = sorted(times.keys() - stored.keys(), key=times.__getitem__)
        for digest in absent[:-_MOST_ABSENT]:
            del times[digest]

        self.lost = [
            replace(key, revoked_at=times[digest])
            for digest, key in stored.items()
            if key.revoked_at is None and digest in times
        ]
        return {**stored, **{key.digest: key for key in self.lost}}
