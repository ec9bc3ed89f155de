"""Imports the user's `App` from a MODULE:APP argument, and explains why an import failed."""

import importlib
import os
import sys
import traceback

from perdure import App, InvalidRequest

# Maps each optional module to the extra of Perdure that installs it, and to the feature that needs it.
_EXTRAS = {"opentelemetry": ("otel", "Tracing"), "pydantic_ai": ("agents", "An agent")}


def load_app(target: str) -> App:
    module_name, _, attribute = target.partition(":")
    module_name = module_name.removesuffix(".py").removeprefix("./").replace("/", ".")
    attribute = attribute or "app"

    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise InvalidRequest(f"cannot import {module_name!r}: {describe_error(error)}") from None

    app = getattr(module, attribute, None)
    if not isinstance(app, App):
        apps = [name for name, value in vars(module).items() if isinstance(value, App)]
        hint = f"; did you mean {module_name}:{apps[0]}?" if apps else ""
        raise InvalidRequest(f"module {module_name!r} has no perdure.App named {attribute!r}{hint}")
    return app


def describe_error(error: Exception) -> str:
    """Return the error's type and message, with the innermost line of the user's code in its traceback."""
    reason = f"{type(error).__name__}: {error}"
    user_frames = [
        frame for frame in traceback.extract_tb(error.__traceback__)[1:] if _is_user_code(frame.filename)
    ]
    if user_frames:
        reason += f" ({user_frames[-1].filename}, line {user_frames[-1].lineno})"
    if isinstance(error, ModuleNotFoundError) and error.name in _EXTRAS:
        # Imported here, so that every command starts without `importlib.metadata`.
        from perdure._shared.extras import missing_extra

        reason += f". {missing_extra(*_EXTRAS[error.name])}"
    return reason


def _is_user_code(filename: str) -> bool:
    return filename.startswith(os.getcwd()) and "site-packages" not in filename
