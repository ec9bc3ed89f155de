"""`workflow.labels`: a workflow's copy of its run's labels."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping

from perdure._shared import validation


class WorkflowLabels(MutableMapping[str, str]):
    """Checks each write at once, and passes it to `publish`, with None for a deletion."""

    def __init__(self, labels: Mapping[str, str], publish: Callable[[str, str | None], None]) -> None:
        self._labels = dict(sorted(labels.items()))
        self._publish = publish

    def __getitem__(self, key: str) -> str:
        return self._labels[key]

    def __setitem__(self, key: str, value: str) -> None:
        validation.check_labels(self._labels | {key: value})
        self._labels[key] = value
        self._publish(key, value)

    def __delitem__(self, key: str) -> None:
        del self._labels[key]
        self._publish(key, None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._labels)

    def __len__(self) -> int:
        return len(self._labels)

    def __repr__(self) -> str:
        return repr(self._labels)
