"""The markers that `workflow.patched` records, and the check that replayed code still asks for them."""

from collections.abc import Collection

from perdure._shared import limits, validation
from perdure._shared.errors import HistoryMismatch


class Patches:
    def __init__(self) -> None:
        # By patch id: the number of the entry from which the new path applies.
        self.markers: dict[str, int] = {}
        self._answers: dict[str, bool] = {}
        # The id of a patch that has given both answers in this instance, if any.
        self._contradicted: str | None = None

    def answer(self, patch_id: str, entry: int, *, may_record: bool) -> tuple[bool, bool]:
        """Return whether to take the patch's new path at this entry, and whether a new marker must be recorded."""
        first = self._answers.get(patch_id)
        # The limit counts every id, even one that was answered False, so that a replay hits it at the same call.
        if first is None:
            validation.check_count(len(self._answers) + 1, limits.PATCHES, "the ids of workflow.patched")
        is_new = may_record and first is None and patch_id not in self.markers
        if is_new:
            self.markers[patch_id] = entry

        answer = self.markers.get(patch_id, entry + 1) <= entry
        if self._answers.setdefault(patch_id, answer) != answer:
            self._contradicted = patch_id
        return answer, is_new

    def check_replay(self, workflow: str, retired: Collection[str]) -> None:
        """At the end of a replay, raise `HistoryMismatch` if a patch gave two answers or is no longer asked for."""
        if self._contradicted is not None:
            raise HistoryMismatch(
                f"workflow {workflow!r} now calls workflow.patched({self._contradicted!r}) earlier than this run "
                "did, and would get two answers; give the new call an id of its own"
            )
        for patch_id in self.markers.keys() - self._answers.keys():
            if patch_id not in retired:
                raise HistoryMismatch(
                    f"this run of workflow {workflow!r} took the new path of workflow.patched({patch_id!r}), which "
                    "the code does not ask for; deploy the code that does or, if that path is now the only one, "
                    f"write @app.workflow(retired_patches=[{patch_id!r}])"
                )
