"""The names of an attempt. A lease token says where its attempt is, so finding it needs no lookup."""

import hashlib
import re
from typing import NamedTuple

from perdure_server.core.changes import AttemptKey
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage

_FORM = re.compile(r"([0-9a-f]{26})\.([0-9]{1,9})\.([0-9]{1,9})\.([0-9a-f]{16})")


class Token(NamedTuple):
    run_id: str
    position: int
    attempt: int
    nonce: str

    @classmethod
    def parse(cls, text: str) -> "Token":
        """Text that is no token becomes one that names no run."""
        if found := _FORM.fullmatch(text):
            return cls(found[1], int(found[2]), int(found[3]), found[4])
        return cls("", 0, 0, "")

    @property
    def key(self) -> AttemptKey:
        return (self.run_id, self.position, self.attempt)

    def __str__(self) -> str:
        return f"{attempt_name(*self.key)}.{self.nonce}"

    def stage_in(self, run: Run) -> Stage | None:
        """The attempt's stage, unless the attempt is superseded."""
        stage = self._leased_in(run)
        return None if stage is None or stage.status.is_terminal else stage

    def stopping_in(self, run: Run) -> Stage | None:
        """The attempt's stage, if that is a cancelled step whose workflow waits for the attempt to stop."""
        stage = self._leased_in(run)
        return stage if stage is not None and stage.status.is_terminal else None

    def _leased_in(self, run: Run) -> Stage | None:
        stage = run.stages.get(self.position)
        if stage is None or stage.lease is None:
            return None
        return stage if (stage.attempt_count, stage.lease.nonce) == (self.attempt, self.nonce) else None


def attempt_name(run_id: str, position: int, attempt: int) -> str:
    """It is unique within the database. A database that has gone back gives the same name out again."""
    return f"{run_id}.{position}.{attempt}"


def tag_of(nonce: str) -> str:
    """It tells apart attempts that have the same name. Views show it, so the nonce can't be worked out from it."""
    return hashlib.blake2s(nonce.encode(), digest_size=6).hexdigest()


def execution_id(key: AttemptKey, tag: str | None) -> str:
    """The id that handlers and views get. An attempt that the first release began has no tag."""
    return f"{attempt_name(*key)}.{tag}" if tag else attempt_name(*key)


def stage_key_of(attempt_name: str) -> tuple[str, int]:
    """The run's id and the stage's position."""
    run_id, position, _ = attempt_name.split(".")
    return run_id, int(position)
