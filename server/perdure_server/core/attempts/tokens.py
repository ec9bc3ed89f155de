"""The identifiers of an attempt: its lease token, its name and its execution id."""

import hashlib
import re
from typing import NamedTuple

from perdure_server.core.changes import AttemptKey
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage

_FORM = re.compile(r"([0-9a-f]{26})\.([0-9]{1,9})\.([0-9]{1,9})\.([0-9a-f]{16})")


class Token(NamedTuple):
    """A lease token. It contains the run's id and the stage's position, so the attempt is found without a query."""

    run_id: str
    position: int
    attempt: int
    nonce: str

    @classmethod
    def parse(cls, text: str) -> "Token":
        """Parse a token. Malformed text gives a token that matches no run."""
        if found := _FORM.fullmatch(text):
            return cls(found[1], int(found[2]), int(found[3]), found[4])
        return cls("", 0, 0, "")

    @property
    def key(self) -> AttemptKey:
        return (self.run_id, self.position, self.attempt)

    def __str__(self) -> str:
        return f"{attempt_name(*self.key)}.{self.nonce}"

    def stage_in(self, run: Run) -> Stage | None:
        """Return the attempt's stage, or None if the attempt is superseded or the stage has ended."""
        stage = self._leased_in(run)
        return None if stage is None or stage.status.is_terminal else stage

    def stopping_in(self, run: Run) -> Stage | None:
        """Return the attempt's stage if it is a cancelled step whose handler has yet to stop, or else None."""
        stage = self._leased_in(run)
        return stage if stage is not None and stage.status.is_terminal else None

    def _leased_in(self, run: Run) -> Stage | None:
        stage = run.stages.get(self.position)
        if stage is None or stage.lease is None:
            return None
        return stage if (stage.attempt_count, stage.lease.nonce) == (self.attempt, self.nonce) else None


def attempt_name(run_id: str, position: int, attempt: int) -> str:
    """Return a name that is unique in the database. After a restore from a backup, a name can be used again."""
    return f"{run_id}.{position}.{attempt}"


def tag_of(nonce: str) -> str:
    """Return a tag that distinguishes attempts with the same name. It is a hash, so views can show it safely."""
    return hashlib.blake2s(nonce.encode(), digest_size=6).hexdigest()


def execution_id(key: AttemptKey, tag: str | None) -> str:
    """Return the id that handlers and views get. An attempt that the first release began has no tag."""
    return f"{attempt_name(*key)}.{tag}" if tag else attempt_name(*key)


def stage_key_of(attempt_name: str) -> tuple[str, int]:
    """Return the run's id and the stage's position from an attempt's name."""
    run_id, position, _ = attempt_name.split(".")
    return run_id, int(position)
