"""Redirects calls of functions that are written in C. This is the only module that depends on CPython's structs.

Assigning to `time.time` would miss every reference that was taken earlier, as by `from time import time`. So the
function object itself is changed, and only for as long as some thread is running workflow code.
"""

import ctypes
import gc
import operator
import os
import sys
import sysconfig
import threading
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_void_p, py_object
from functools import partial
from types import BuiltinFunctionType, ModuleType
from typing import Any

Function = Callable[..., Any]
# Takes a function, and returns the function to call in its place.
Wrap = Callable[[Function], Function]
# A part of a struct, and the bytes to put there.
_Write = tuple[ctypes.Array[ctypes.c_char], bytes]

_METH_VARARGS, _METH_KEYWORDS, _METH_NOARGS, _METH_O, _METH_CLASS, _METH_FASTCALL = 1, 2, 4, 8, 16, 128
_TPFLAGS_IMMUTABLETYPE, _TPFLAGS_HEAPTYPE = 1 << 8, 1 << 9
_TP_FLAGS_OFFSET = object.__basicsize__ + 19 * ctypes.sizeof(c_void_p)
# The number of fields that `PyCFunctionObject` has after its header.
_FUNCTION_POINTERS = 5
# The functions of the C API that this module calls.
_HELPERS = "PyDescr_NewMethod PyType_Modified PyCFunction_GetFunction PyCFunction_NewEx Py_IncRef"

# Maps each calling convention to a C API function that has that signature and calls its first argument. To
# redirect a built-in function, its code is set to that C function and its `__self__` to a callable that runs
# the wrapper.
_CALLS_SELF = {
    _METH_NOARGS: "PyObject_CallObject",
    _METH_O: "PyObject_CallOneArg",
    _METH_VARARGS: "PyObject_CallObject",
    _METH_VARARGS | _METH_KEYWORDS: "PyObject_Call",
    _METH_FASTCALL | _METH_KEYWORDS: "PyObject_Vectorcall",
}
# A method can't be redirected through `__self__`, which must stay the instance. Instead, the wrapper is
# installed as an operator that the class does not use, and the method's code is set to the C API function
# that applies that operator. This maps each calling convention to that C function and the operator's name.
_APPLIES_OPERATOR = {
    _METH_NOARGS: ("PyNumber_Invert", "__invert__"),
    _METH_O: ("PyNumber_Lshift", "__lshift__"),
}
# Python freezes a few hundred objects by itself. More than this many means that the program called `gc.freeze`.
_FROZEN_BY_PYTHON = 5_000


class _MethodDef(ctypes.Structure):
    """`PyMethodDef`, which is part of the stable ABI."""

    _fields_ = (("name", c_char_p), ("function", c_void_p), ("flags", c_int), ("doc", c_void_p))


class _FunctionFields(ctypes.Structure):
    """The first two fields of `PyCFunctionObject`, after the header that every object has."""

    _fields_ = (("definition", ctypes.POINTER(_MethodDef)), ("owner", c_void_p))


class _BoundOnce:
    """A class method that is bound once for each class, so that the bound function can be redirected."""

    def __init__(self, method: Any, redirect: Callable[[Function], object]) -> None:
        self._method = method
        self._redirect = redirect
        self._bound: dict[type, Function] = {}

    def __get__(self, instance: object, cls: type) -> Function:
        try:
            return self._bound[cls]
        except KeyError:
            function = self._method.__get__(None, cls)
            self._redirect(function)
            return self._bound.setdefault(cls, function)


class Redirects:
    """Functions that are redirected while any thread is between `begin` and `end`, and untouched at other times."""

    def __init__(self) -> None:
        # Reentrant, because a finalizer that the garbage collector runs may look up `datetime.now`.
        self._lock = threading.RLock()
        self._threads = 0
        # The ids of the redirected functions and of their copies, neither of which may be redirected again.
        self._functions: set[int] = set()
        self._on: list[_Write] = []
        self._off: list[_Write] = []
        os.register_at_fork(after_in_child=self._forget_threads)

    def begin(self) -> None:
        with self._lock:
            self._threads += 1
            if self._threads == 1:
                _write(self._on)

    def end(self) -> None:
        with self._lock:
            self._threads -= 1
            if self._threads == 0:
                _write(self._off)

    def suspended_for(self, function: Function) -> Function:
        """Wrap `function` so that the redirects are off while it runs.

        This is for a function that patches the same C structs, as time-machine's does.
        """

        def suspending(*args: Any) -> Any:
            with self._lock:
                _write(self._off)
                try:
                    return function(*args)
                finally:
                    _write(self._on if self._threads else self._off)

        return suspending

    def add_function(self, function: Any, wrap: Wrap) -> bool:
        """Redirect a built-in function, through whatever reference it is called. Return False if that can't be done."""
        with self._lock:
            return id(function) in self._functions or self._redirect(function, wrap)

    def add_method(self, instance: Any, name: str, wrap: Wrap) -> Function | None:
        """Redirect a built-in method for every instance of `type(instance)`, even where it is already bound.

        Returns a copy of the method that is never redirected, or None if that can't be done.
        """
        bound = getattr(instance, name)
        if (fields := _fields_of(bound)) is None:
            return None
        definition = fields.definition.contents
        if definition.flags not in _APPLIES_OPERATOR or not type(instance).__flags__ & _TPFLAGS_HEAPTYPE:
            return None

        api_name, operator_name = _APPLIES_OPERATOR[definition.flags]
        original = _MethodDef.from_buffer_copy(definition)
        _keep_forever(original)

        new_method = _api("PyDescr_NewMethod", py_object, py_object, c_void_p)
        method: Function = new_method(type(instance), ctypes.addressof(original))
        set_class_attribute(type(instance), operator_name, wrap(method))
        self._add(
            c_void_p.from_buffer(definition, _MethodDef.function.offset), c_void_p(_address_of(api_name))
        )
        return method

    def add_class_method(self, cls: type, name: str, wrap: Wrap) -> None:
        """Redirect a built-in class method, such as `datetime.now`, for the class and its subclasses.

        Each lookup of such a method normally makes a new function object. So the objects that already exist
        are redirected, and `_BoundOnce` makes every later lookup return one redirected object for each class.
        """
        redirect = partial(self.add_function, wrap=wrap)
        set_class_attribute(cls, name, _BoundOnce(vars(cls)[name], redirect))
        for function in _bound_to_classes(cls, name):
            redirect(function)

    def _redirect(self, function: Any, wrap: Wrap) -> bool:
        if (fields := _fields_of(function)) is None:
            return False
        definition = fields.definition.contents
        if (api_name := _CALLS_SELF.get(definition.flags & ~_METH_CLASS)) is None:
            return False

        original = _copy_of(function, definition)
        self._functions |= {id(function), id(original)}
        owner = _callable_owner(function.__self__, wrap(original))
        redirected = _MethodDef.from_buffer_copy(definition)
        redirected.function = _address_of(api_name)
        # The function's struct will point to `redirected` and `owner` without counting a reference, so
        # neither may ever be freed.
        _keep_forever(function, redirected, owner)
        self._add(fields, _FunctionFields(ctypes.pointer(redirected), id(owner)))
        return True

    def _add(self, target: Any, redirected: Any) -> None:
        """Record a struct's original and redirected bytes, for `begin` and `end` to switch between.

        Each switch is one assignment, during which no other thread runs.
        """
        memory = (ctypes.c_char * ctypes.sizeof(target)).from_buffer(target)
        with self._lock:
            self._off.append((memory, bytes(target)))
            self._on.append((memory, bytes(redirected)))
            if self._threads:
                memory.raw = bytes(redirected)

    def _forget_threads(self) -> None:
        """Undo the redirects in a forked child, which does not have the threads that were running workflow code."""
        self._lock, self._threads = threading.RLock(), 1
        self.end()


def set_class_attribute(cls: type, name: str, value: object) -> None:
    """Do what `setattr` does, even for a class that is written in C and would refuse it."""
    if not cls.__flags__ & _TPFLAGS_IMMUTABLETYPE:
        setattr(cls, name, value)
        return
    if not IS_SUPPORTED:
        return

    # The interpreter's caches may still point to the old value.
    _keep_forever(vars(cls).get(name))
    if cls.__flags__ & _TPFLAGS_HEAPTYPE:
        # Make the class mutable for a moment, because only `setattr` updates the C slots that operators use.
        flags = _flags_of(cls)
        flags.value &= ~_TPFLAGS_IMMUTABLETYPE
        setattr(cls, name, value)
        flags.value |= _TPFLAGS_IMMUTABLETYPE
    else:
        (attributes,) = gc.get_referents(vars(cls))
        attributes[name] = value
        _api("PyType_Modified", None, py_object)(cls)


def _write(writes: list[_Write]) -> None:
    for memory, content in writes:
        memory.raw = content


def _flags_of(cls: type) -> ctypes.c_ulong:
    return ctypes.c_ulong.from_address(id(cls) + _TP_FLAGS_OFFSET)


def _fields_of(function: Any) -> _FunctionFields | None:
    """Return the struct of a built-in function, or None if it does not contain what this module expects.

    The result points into the function, so the caller must keep the function alive.
    """
    if not IS_SUPPORTED or type(function) is not BuiltinFunctionType:
        return None
    fields = _FunctionFields.from_address(id(function) + object.__basicsize__)
    if fields.owner != id(function.__self__):
        return None
    code = _api("PyCFunction_GetFunction", c_void_p, py_object)(function)
    return fields if fields.definition.contents.function == code else None


def _copy_of(function: Any, definition: _MethodDef) -> Function:
    new_function = _api("PyCFunction_NewEx", py_object, c_void_p, py_object, py_object)
    copy: Function = new_function(ctypes.addressof(definition), function.__self__, function.__module__)
    return copy


def _callable_owner(owner: object, call: Function) -> object:
    """Make an object that replaces a function's `__self__` and runs `call`. The function can still be pickled."""
    members = {
        "__call__": staticmethod(call),
        "__reduce__": lambda _: (operator.getitem, ([owner], 0)),
    }
    if isinstance(owner, ModuleType):
        return type("module", (ModuleType,), members)(owner.__name__)
    return type("Redirect", (), members)()


def _bound_to_classes(cls: type, name: str) -> list[Any]:
    """The built-in functions with this name that are bound to the class or to a subclass."""
    classes = [cls]
    for each in classes:
        classes += type.__subclasses__(each)

    was_frozen = gc.get_freeze_count() > _FROZEN_BY_PYTHON
    if was_frozen:
        gc.unfreeze()
    referrers = gc.get_referrers(*classes)
    if was_frozen:
        gc.freeze()
    return [each for each in referrers if type(each) is BuiltinFunctionType and each.__name__ == name]


def _keep_forever(*objects: object) -> None:
    """Keep objects alive even during interpreter shutdown, when a daemon thread may have left the redirects on."""
    for each in objects:
        _api("Py_IncRef", None, py_object)(each)


def _api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _address_of(api_name: str) -> int | None:
    return ctypes.cast(ctypes.pythonapi[api_name], c_void_p).value


def _is_layout_known() -> bool:
    """Return whether this interpreter has the structs and functions that this module expects. Nothing is written."""
    # Without the GIL, another thread could call a function whose struct is half written.
    if sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return False

    needed = [*_CALLS_SELF.values(), *(name for name, _ in _APPLIES_OPERATOR.values()), *_HELPERS.split()]
    if not all(hasattr(ctypes.pythonapi, name) for name in needed):
        return False
    expected_size = object.__basicsize__ + _FUNCTION_POINTERS * ctypes.sizeof(c_void_p)
    if BuiltinFunctionType.__basicsize__ != expected_size:
        return False
    fields = _FunctionFields.from_address(id(len) + object.__basicsize__)
    if fields.owner != id(len.__self__):  # type: ignore[attr-defined]
        return False
    return all(
        _flags_of(cls).value == cls.__flags__ and list(map(type, gc.get_referents(vars(cls)))) == [dict]
        for cls in (partial, _BoundOnce)
    )


IS_SUPPORTED = _is_layout_known()
