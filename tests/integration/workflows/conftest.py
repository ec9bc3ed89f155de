import pytest

from perdure import Context, Failure


@pytest.fixture
def work(timed):
    """A handler that records each call with its idempotency key, and then fails if its input is in `work.broken`."""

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
        """Return the effects, in order, at a provider that does the work once for each idempotency key."""
        by_key = {}
        for key, name in zip(do.keys, do.calls, strict=True):
            assert by_key.setdefault(key, name) == name, f"{name} shares a key with {by_key[key]}"
        return list(by_key.values())

    do.calls, do.keys, do.broken, do.broken_once, do.effects = [], [], set(), set(), effects
    return do
