"""The functions that workflow code must not call, and the wrappers that tell the thread's guard of a call."""

import _random
import builtins
import datetime
import functools
import logging
import os
import random
import sys
import threading
import time
import zoneinfo
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

from perdure._workflow.determinism import cpython
from perdure._workflow.determinism.cpython import Function

log = logging.getLogger("perdure.worker")


@dataclass(frozen=True)
class Hazard:
    what: str
    advice: str
    is_effect: bool = False


def _effect(what: str) -> Hazard:
    return Hazard(what, "Every replay would do that again, so do it in an @app.handler and await that.", True)


_DIFFERS = "A replay would get another value, so"
_CLOCK = Hazard("reads the clock", f"{_DIFFERS} use workflow.now().")
_RANDOM = Hazard(
    "draws a random number",
    f"{_DIFFERS} use workflow.random() or random.Random(workflow.random()), "
    "or make a secret in an @app.handler.",
)
_UUID = Hazard("makes a UUID", f"{_DIFFERS} use workflow.uuid().")
_SLEEP = Hazard("blocks its thread", "Use `await asyncio.sleep(...)`, which is durable.", True)
_FILES = _effect("uses the file system")
_NETWORK = _effect("uses the network")
_DATABASE = _effect("uses a database")
_PROCESS = _effect("uses another process")
_THREAD = _effect("uses another thread")

# For each module: a class or "", the names of its functions, and what calling one of them does. A name that this
# Python or this version of a library lacks is left out.
_WATCHED: dict[str, list[tuple[str, str, Hazard]]] = {
    "time": [
        ("", "time time_ns monotonic monotonic_ns perf_counter perf_counter_ns", _CLOCK),
        (
            "",
            "process_time process_time_ns thread_time thread_time_ns clock_gettime clock_gettime_ns",
            _CLOCK,
        ),
        ("", "localtime gmtime ctime asctime strftime", _CLOCK),
        ("", "sleep", _SLEEP),
    ],
    "os": [
        ("", "urandom getrandom", _RANDOM),
        ("", "open stat access listdir scandir mkdir rmdir remove unlink rename replace", _FILES),
        ("", "link symlink chmod chown truncate utime chdir", _FILES),
        ("", "system fork posix_spawn posix_spawnp kill killpg", _PROCESS),
    ],
    "builtins": [("", "open", _FILES)],
    "_uuid": [("", "generate_time_safe", _UUID)],
    "_socket": [("", "getaddrinfo getnameinfo gethostbyname gethostbyname_ex gethostbyaddr", _NETWORK)],
    "socket": [
        ("socket", "bind connect connect_ex send sendall sendto sendmsg sendfile", _NETWORK),
        ("socket", "recv recv_into recvfrom", _NETWORK),
    ],
    "ssl": [("SSLSocket", "send write read", _NETWORK)],
    "grpc._channel": [
        ("_UnaryUnaryMultiCallable", "__call__ with_call future", _NETWORK),
        ("_UnaryStreamMultiCallable", "__call__", _NETWORK),
    ],
    "_sqlite3": [
        ("", "connect", _DATABASE),
        ("Connection", "execute executemany executescript", _DATABASE),
        ("Cursor", "execute executemany executescript", _DATABASE),
    ],
    "psycopg": [("Connection", "wait", _DATABASE)],
    "subprocess": [("Popen", "__init__", _PROCESS)],
    "multiprocessing.process": [("BaseProcess", "start", _PROCESS)],
    "concurrent.futures.process": [("ProcessPoolExecutor", "submit", _PROCESS)],
    "_thread": [("", "start_new_thread", _THREAD)],
    "threading": [("Thread", "start", _THREAD)],
    "concurrent.futures.thread": [("ThreadPoolExecutor", "submit", _THREAD)],
}
# These are watched only if the program imports them.
_THIRD_PARTY = {"psycopg"}
# The real functions, in case a test has replaced one with a mock when the first workflow runs.
_AT_IMPORT = {module: dict(vars(module)) for module in (builtins, os, time)}
_CLASS_METHODS = [(datetime.datetime, "now"), (datetime.datetime, "utcnow"), (datetime.date, "today")]
_OS_FEATURES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)
_GLOBAL_GENERATOR = vars(random)["_inst"]


def _has_time(args: tuple[Any, ...]) -> bool:
    return bool(args) and args[0] is not None


def _is_time_zone(args: tuple[Any, ...]) -> bool:
    return bool(args) and isinstance(args[0], str) and args[0].startswith(zoneinfo.TZPATH)


# The arguments with which a watched function is harmless. `ZoneInfo` opens its files from C, where no frame shows it.
_IS_HARMLESS: dict[str, Callable[[tuple[Any, ...]], bool]] = {
    **dict.fromkeys(["time.localtime", "time.gmtime", "time.ctime", "time.asctime"], _has_time),
    "time.strftime": lambda args: _has_time(args[1:]),
    "open": _is_time_zone,
}


def refine(hazard: Hazard, packages: set[str]) -> Hazard:
    """The hazard whose advice fits a call that was made through these packages."""
    if "uuid" in packages:
        return _UUID
    return _FILES if "tempfile" in packages else hazard


class Watcher:
    """Wraps the watched functions. `thread.guard` is the guard of the calling thread, or None."""

    def __init__(self, thread: Any) -> None:
        self.redirects = cpython.Redirects()
        self._thread = thread
        self._lock = threading.RLock()
        self._has_begun = False
        self._unwatched_modules = set(_WATCHED)

    def install(self) -> None:
        """Watch whatever has been imported since the last call."""
        if self._has_begun and sys.modules.keys().isdisjoint(self._unwatched_modules):
            return
        with self._lock:
            if not self._has_begun:
                self._watch_dates_and_generators()
                # Workflow code may import one of these and use it in the same turn.
                for name in _WATCHED.keys() - _THIRD_PARTY:
                    with suppress(ImportError):
                        import_module(name)
                self._has_begun = True

            for name in self._unwatched_modules & sys.modules.keys():
                module = sys.modules[name]
                if not getattr(getattr(module, "__spec__", None), "_initializing", False):
                    self._watch_module(name, module)
                    self._unwatched_modules = self._unwatched_modules - {name}

    def _watch_module(self, module_name: str, module: object) -> None:
        for class_name, names, hazard in _WATCHED[module_name]:
            owner: Any = getattr(module, class_name, None) if class_name else module
            for name in [name for name in names.split() if hasattr(owner, name)]:
                full_name = ".".join(filter(None, (module_name.lstrip("_"), class_name, name)))
                wrap = functools.partial(self._wrap, full_name.removeprefix("builtins."), hazard)
                if class_name:
                    cpython.set_class_attribute(owner, name, wrap(getattr(owner, name)))
                else:
                    self._watch_function(owner, name, wrap)

    def _watch_function(self, module: ModuleType, name: str, wrap: cpython.Wrap) -> None:
        function = _AT_IMPORT.get(module, vars(module)).get(name) or getattr(module, name)
        features = [each for each in _OS_FEATURES if function in each]
        if not self.redirects.add_function(function, wrap) and cpython.IS_SUPPORTED:
            # `os.kill` can't be redirected. Replacing it misses the references that were taken earlier.
            function = wrap(function)
            function.__module__ = module.__name__
            setattr(module, name, function)

        # A function has another hash while it is redirected, and must be found in these sets at all times.
        self.redirects.begin()
        for feature in features:
            feature.add(function)
        self.redirects.end()

    def _wrap(self, name: str, hazard: Hazard, function: Function) -> Function:
        thread, is_harmless = self._thread, _IS_HARMLESS.get(name)

        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if thread.guard is not None and not (is_harmless and is_harmless(args)):
                thread.guard.check(name, hazard)
            return function(*args, **kwargs)

        return watched

    def _watch_dates_and_generators(self) -> None:
        if not cpython.IS_SUPPORTED:
            log.warning(
                "on this build of Python, workflows' use of the clock, random and files is not checked"
            )

        for cls, name in _CLASS_METHODS:
            wrap = functools.partial(self._wrap, f"{cls.__name__}.{name}", _CLOCK)
            self.redirects.add_class_method(cls, name, wrap)

        unwatched = {}
        for name in ("random", "getrandbits"):
            wrap = functools.partial(self._wrap, f"random.{name}", _RANDOM)
            if method := self.redirects.add_method(_random.Random(0), name, wrap):
                unwatched[name] = method
        for name in ("seed", "setstate"):
            setattr(random.Random, name, self._wrap_seeding(getattr(random.Random, name), unwatched))

    def _wrap_seeding(self, function: Function, unwatched: dict[str, Function]) -> Function:
        """A generator that workflow code has seeded gets the methods that are not watched, and runs at full speed.

        Any other generator either has a seed from the operating system or is shared with other runs.
        """
        thread = self._thread

        @functools.wraps(function)
        def seeding(generator: random.Random, *args: Any, **kwargs: Any) -> None:
            function(generator, *args, **kwargs)
            if thread.guard is None or generator is _GLOBAL_GENERATOR:
                return
            is_seeded = (args[0] if args else kwargs.get("a", kwargs.get("state"))) is not None
            for name, method in unwatched.items():
                if getattr(type(generator), name) is not getattr(_random.Random, name):
                    continue
                if is_seeded:
                    setattr(generator, name, method.__get__(generator))
                else:
                    vars(generator).pop(name, None)

        return seeding
