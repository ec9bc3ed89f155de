"""An `Environment` on a virtual clock, with an app, a raw client and restarts, for tests that need time to pass."""

from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from functools import cached_property

from perdure import App, Context
from perdure.testing import Environment
from tests.support.raw import Raw

START = datetime(2030, 1, 1, tzinfo=UTC)
HOUR, DAY = 3600, 86400


def at(seconds):
    return START + timedelta(seconds=seconds)


class Timed(ExitStack):
    def __init__(self, db):
        super().__init__()
        self._db = db
        self.begins = START
        self.app = App()
        self.handler = self.app.handler

        @self.handler
        def echo(ctx: Context):
            return dict(ctx.outputs)

    @cached_property
    def env(self):
        return self.enter_context(Environment(self.app, start=self.begins, db=self._db))

    @cached_property
    def raw(self):
        raw = Raw(self.client.address)
        self.callback(raw.close)
        return raw

    @property
    def client(self):
        return self.env.client

    @property
    def schedules(self):
        return self.client.schedules

    def advance(self, seconds=0):
        self.env.advance(seconds)

    def start(self, *args, **options):
        """Start a run, and let it go as far as it can without the clock moving."""
        run = self.client.start(*args, **options)
        self.advance()
        return run

    def restart(self, after):
        """Stop the server, and start a new one `after` seconds later.

        `Run` objects from the old server stop working.
        """
        self.begins = self.env.now + timedelta(seconds=after)
        self.close()
        del self.env
        vars(self).pop("raw", None)
        self.advance()
