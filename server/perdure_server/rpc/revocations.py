"""A server's memory of revoked keys, which outlasts a restore or a failover of its database."""

from collections.abc import Mapping
from dataclasses import replace

from perdure_server.core.api_keys import Key

# The most revoked keys that are remembered although the database does not hold them.
_MOST_ABSENT = 10_000


class Revocations:
    def __init__(self) -> None:
        # The time at which each key was revoked, by its digest.
        self._times: dict[str, float] = {}
        # The keys that the database last showed as working, although they have been revoked.
        self.lost: list[Key] = []

    def correct(self, stored: Mapping[str, Key]) -> dict[str, Key]:
        """Note the revocations among all the database's keys. Return those keys with lost revocations put back."""
        times = self._times
        times |= {digest: key.revoked_at for digest, key in stored.items() if key.revoked_at is not None}

        # An absent key may come back, since a restore empties the table before it fills it.
        absent = sorted(times.keys() - stored.keys(), key=times.__getitem__)
        for digest in absent[:-_MOST_ABSENT]:
            del times[digest]

        self.lost = [
            replace(key, revoked_at=times[digest])
            for digest, key in stored.items()
            if key.revoked_at is None and digest in times
        ]
        return {**stored, **{key.digest: key for key in self.lost}}
