import pytest

from perdure import Context, Failure


@pytest.fixture
def work(timed):
    """A handler that notes each call and its key. After that it fails, for the names in `work.broken`."""

    @timed.handler
    def do(name: str, ctx: Context):
        do.calls.append(name)
        do.keys.append(ctx.idempotency_key)
        if name in do.broken:
            raise Failure(f"{name} is broken")
        if name in do.broken_once:
            do.broken_once.remove(name)
            raise ConnectionError("the reply was lost")
        return name

    def effects():
        """What a provider that goes by the keys would have done, in order."""
        by_key = {}
        for key, name in zip(do.keys, do.calls, strict=True):
            assert by_key.setdefault(key, name) == name, f"{name} shares a key with {by_key[key]}"
        return list(by_key.values())

    do.calls, do.keys, do.broken, do.broken_once, do.effects = [], [], set(), set(), effects
    return do
