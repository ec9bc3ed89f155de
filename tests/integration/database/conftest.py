import pytest

from perdure import Context, Failure
from tests.support.shop_database import Shop


@pytest.fixture
def shop(db, last_cleanups):
    made = Shop(db)
    last_cleanups.callback(made.engine.dispose)
    return made


@pytest.fixture
def lose_reports():
    """Gives a function that makes an app's first attempts fail after their handlers have returned."""

    def install(app, count=1):
        lost = []

        @app.middleware
        async def lose(ctx: Context, call_next):
            output = await call_next()
            if len(lost) < count:
                lost.append(output)
                raise Failure("The report was lost.")
            return output

        return lost

    return install
