"""Copies an app with some of its handlers' functions replaced. The original app is not changed."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from perdure._app.app import App
from perdure._definitions.handler import Handler
from perdure._definitions.stage import handler_name

Overrides = Mapping[Any, Callable[..., Any] | Handler[Any, Any]]


def with_overrides(app: App, overrides: Overrides) -> App:
    fakes = {
        handler_name(key): fake.fn if isinstance(fake, Handler) else fake for key, fake in overrides.items()
    }
    changed = _copy(app, fakes, app.handlers, {})

    # If the app has no handler with an override's name, add one. It stands in for another worker's handler.
    for name in fakes.keys() - changed.handlers.keys():
        changed.handler(name=name)(fakes[name])
    return changed


def _copy(
    app: App,
    fakes: Mapping[str, Callable[..., Any]],
    highest: Mapping[str, Handler[Any, Any]],
    copies: dict[App, App],
) -> App:
    if app not in copies:
        copies[app] = changed = copy.copy(app)
        changed._included = [_copy(included, fakes, highest, copies) for included in app._included]
        changed._handlers = {
            key: handler._with_function(fakes[handler.name]) if handler.name in fakes else handler
            for key, handler in app._handlers.items()
            # A replacement may be a plain handler, which has no versions, so it takes the place of the highest.
            if handler.name not in fakes or handler.version == highest[handler.name].version
        }
    return copies[app]
