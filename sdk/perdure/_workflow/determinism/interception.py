"""The functions that workflow code must not call, and the wrappers that tell the thread's guard of a call."""

import _random
import builtins
import functools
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
from types import BuiltinFunctionType, ModuleType
from typing import Any

from perdure._util.worker_log import log
from perdure._workflow.determinism import cpython
from perdure._workflow.determinism.cpython import Function


@dataclass(frozen=True)
class Hazard:
    """What is wrong with calling a watched function, and what to do instead. Both go into the stall's message."""

    what: str
    advice: str
    is_effect: bool = False
    # True if libraries make this call to configure themselves, so that it is a violation only in the user's own code.
    spares_libraries: bool = False


def _effect(what: str) -> Hazard:
    return Hazard(what, "Every replay would do that again, so do it in an @app.handler and await that.", True)


_DIFFERS = "A replay would get another value, so"
_CLOCK = Hazard("reads the clock", f"{_DIFFERS} use workflow.now().")
_TODAY = Hazard(
    "completes a date with today's", f"{_DIFFERS} give it a default= that comes from workflow.now()."
)
_RANDOM = Hazard(
    "draws a random number",
    f"{_DIFFERS} use workflow.random() or random.Random(workflow.random()), "
    "or make a secret in an @app.handler.",
)
_UUID = Hazard("makes a UUID", f"{_DIFFERS} use workflow.uuid().")
_ENVIRONMENT = Hazard(
    "reads an environment variable",
    "Another worker or deploy could have another value, so pass it in the input, or read it in an @app.handler.",
    spares_libraries=True,
)
_SLEEP = Hazard("blocks its thread", "Use `await asyncio.sleep(...)`, which is durable.", True)
_FILES = _effect("uses the file system")
_NETWORK = _effect("uses the network")
_DATABASE = _effect("uses a database")
_PROCESS = _effect("uses another process")
_THREAD = _effect("uses another thread")

# For each module, rows of: a class name or "", the names of functions, and the hazard of calling them. A name that
# this Python or this version of a library lacks is ignored.
_WATCHED: dict[str, list[tuple[str, str, Hazard | None]]] = {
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
        ("", "link symlink chmod chown truncate utime chdir write writev pwrite", _FILES),
        ("", "system fork posix_spawn posix_spawnp kill killpg", _PROCESS),
        ("_Environ", "__getitem__ __iter__", _ENVIRONMENT),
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
    "dateutil.parser": [("parser", "parse", _TODAY)],
    # A hazard of None means that the redirects are turned off during the call. time-machine's `patch` and
    # `unpatch` need that, because they change the same C functions as this package does.
    "_time_machine": [("", "patch unpatch", None)],
}
# The modules in `_WATCHED` that Perdure does not import itself. Each is watched once the program imports it.
_THIRD_PARTY = {"psycopg", "dateutil.parser", "_time_machine"}
# The contents of these modules when Perdure was imported. They give the real function if a test has replaced
# it with a mock by the time that the first workflow runs.
_AT_IMPORT = {module: dict(vars(module)) for module in (builtins, os, time)}
# The real date classes. A test may have replaced them with mocks in `datetime`, or with subclasses in every module.
_DATE_CLASSES: dict[str, Any] = {cls.__name__: cls for cls in import_module("_datetime").datetime.__mro__}
_DATE, _DATETIME = _DATE_CLASSES["date"], _DATE_CLASSES["datetime"]
_CLASS_METHODS = [(_DATETIME, "now"), (_DATETIME, "utcnow"), (_DATE, "today")]
_OS_FEATURES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)
_GLOBAL_GENERATOR = vars(random)["_inst"]
_GENERATOR = type(_GLOBAL_GENERATOR)


def _is_real(found: object, name: str, kind: type) -> bool:
    return issubclass(type(found), kind) and getattr(found, "__name__", None) == name


def _has_time(*args: Any, **_: Any) -> bool:
    return bool(args) and args[0] is not None


def _is_time_zone(file: object = None, *_: Any, **__: Any) -> bool:
    return isinstance(file, str) and file.startswith(zoneinfo.TZPATH)


def _is_whole_date(parser: Any, timestr: object, default: object = None, *args: Any, **kwargs: Any) -> bool:
    """Return whether dateutil can parse the text without today's date, which fills in the parts that a text lacks."""
    if default is not None or not isinstance(timestr, str | bytes):
        return True
    # Parse the text with two default dates that differ in year, month and day. If the results agree, the text
    # needs no default.
    first, second = (
        parser.parse(timestr, _DATETIME(*day), *args, **kwargs) for day in [(2000, 1, 1), (2004, 3, 15)]
    )
    return bool(first == second)


# Maps a function's name to a test of whether a call's arguments make it harmless. `open` is tested by its
# path because `ZoneInfo` opens its files from C, so the stack does not show that `zoneinfo` is the caller.
_IS_HARMLESS: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(["time.localtime", "time.gmtime", "time.ctime", "time.asctime"], _has_time),
    "time.strftime": lambda *args, **_: _has_time(*args[1:]),
    # Standard output and standard error.
    "os.write": lambda *args, **_: args[:1] in ((1,), (2,)),
    "dateutil.parser.parser.parse": _is_whole_date,
    "open": _is_time_zone,
}


def refine(hazard: Hazard, packages: set[str]) -> Hazard:
    """Return the hazard whose advice best fits a call that was made through these packages."""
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
        self._unwatched = {
            module: [
                (class_name, name, hazard) for class_name, names, hazard in rows for name in names.split()
            ]
            for module, rows in _WATCHED.items()
        }

    def install(self) -> None:
        """Watch whatever has been imported since the last call."""
        if self._has_begun and sys.modules.keys().isdisjoint(self._unwatched):
            return
        with self._lock:
            if not self._has_begun:
                self._watch_dates_and_generators()
                # Workflow code may import one of these and use it in the same turn.
                for name in _WATCHED.keys() - _THIRD_PARTY:
                    with suppress(ImportError):
                        import_module(name)
                self._has_begun = True

            for name in self._unwatched.keys() & sys.modules.keys():
                module = sys.modules[name]
                if not getattr(getattr(module, "__spec__", None), "_initializing", False):
                    left = [each for each in self._unwatched[name] if not self._watch(name, module, *each)]
                    # Other threads read `_unwatched` without the lock, so it is replaced, not mutated.
                    self._unwatched = {
                        key: each for key, each in {**self._unwatched, name: left}.items() if each
                    }

    def _watch(
        self, module_name: str, module: ModuleType, class_name: str, name: str, hazard: Hazard | None
    ) -> bool:
        """Watch one function. Return False if a mock has replaced it, so that it must be tried again later."""
        owner: Any = getattr(module, class_name, None) if class_name else module
        if class_name and owner is not None and not _is_real(owner, class_name, type):
            return False
        if not hasattr(owner, name):
            return True

        full_name = ".".join(filter(None, (module_name.lstrip("_"), class_name, name))).removeprefix(
            "builtins."
        )
        full_name = full_name.replace("os._Environ", "os.environ")
        function = getattr(owner, name)
        if hazard is None:
            setattr(module, name, self.redirects.suspended_for(function))
            return True

        wrap = functools.partial(self._wrap, full_name, hazard)
        if class_name:
            if is_real := _is_real(function, name, object):
                cpython.set_class_attribute(owner, name, wrap(function))
            return is_real
        for each in (_AT_IMPORT.get(module, {}).get(name), function):
            if type(each) is BuiltinFunctionType and self._watch_function(module, name, each, wrap):
                return True
        return False

    def _watch_function(self, module: ModuleType, name: str, function: Function, wrap: cpython.Wrap) -> bool:
        features = [each for each in _OS_FEATURES if function in each]
        if not self.redirects.add_function(function, wrap) and cpython.IS_SUPPORTED:
            if getattr(module, name) is not function:
                return False
            # Some functions, such as `os.kill` and `os.write`, can't be redirected. Replace the module's
            # attribute instead, although that misses references that were taken earlier.
            function = wrap(function)
            function.__module__ = module.__name__
            setattr(module, name, function)

        # A built-in function's hash changes while it is redirected. Add it to sets such as `os.supports_fd`
        # under that second hash too, so that membership tests work at all times.
        self.redirects.begin()
        for feature in features:
            feature.add(function)
        self.redirects.end()
        return True

    def _wrap(self, name: str, hazard: Hazard, function: Function) -> Function:
        thread, is_harmless = self._thread, _IS_HARMLESS.get(name)

        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if thread.guard is not None and not (is_harmless and is_harmless(*args, **kwargs)):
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
            setattr(_GENERATOR, name, self._wrap_seeding(getattr(_GENERATOR, name), unwatched))

    def _wrap_seeding(self, function: Function, unwatched: dict[str, Function]) -> Function:
        """Wrap `seed` or `setstate`, so that a generator which workflow code has seeded is not watched.

        Such a generator is deterministic. Any other generator is seeded by the operating system, or is shared
        with other runs.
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
