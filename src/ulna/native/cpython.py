"""CPython's and NumPy's objects, as emitted code sees them."""

import ctypes
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from ulna.jit.language import Function
from ulna.jit.values import I32, Pointer, Vec
from ulna.native.loader import Code
from ulna.native.steps import WORD

HAS_GIL = "free-threading" not in sys.version

# The layouts of `PyObject`, `PyTupleObject`, `PyBytesObject` and `PyArrayObject`, which are part of their ABIs.
TYPE = object.__basicsize__ - WORD
_REFERENCES = TYPE - WORD
ITEMS = tuple.__basicsize__
BYTES = bytes.__basicsize__ - 1
DATA, RANK, EXTENTS, _, _, DTYPE, FLAGS = (object.__basicsize__ + i * WORD for i in range(7))

CONTIGUOUS_AND_ALIGNED, WRITEABLE = 0x101, 0x400
"""Among an array's flags."""

_METH_FASTCALL = 0x80
_NEW_FROM_DESCR = 94
"""The place of `PyArray_NewFromDescr` in NumPy's table of C functions, which is the same in all versions."""


def new_array_address() -> int:
    """The address of `PyArray_NewFromDescr`."""
    open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return open_capsule(import_module("numpy._core._multiarray_umath")._ARRAY_API, None)[_NEW_FROM_DESCR]


def item(of_tuple: Pointer, position: Vec | int) -> Pointer:
    """Where an item of a tuple is kept."""
    return of_tuple + ITEMS + position * WORD


def has_one_owner(held: Pointer) -> Vec:
    """Only where there is a GIL. The count is the low half of its word."""
    return (held + _REFERENCES).load(I32).equals(1)


def is_only_thread(function: Function) -> Vec:
    """Whether the caller is the interpreter's one thread."""
    own = function.call_for_pointer("PyThreadState_Get", [])
    interpreter = function.call_for_pointer("PyThreadState_GetInterpreter", [own])
    newest = function.call_for_pointer("PyInterpreterState_ThreadHead", [interpreter])
    return newest.is_same(own) & function.call_for_pointer("PyThreadState_Next", [own]).is_null()


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_definitions: dict[int, tuple[_MethodDefinition, Code]] = {}
"""CPython reads a function's definition even while it frees the function, so these live for ever."""


def builtin_function(code: Code, owner: object) -> Callable[..., Any]:
    """`code` is `PyObject *code(PyObject *owner, PyObject **arguments, Py_ssize_t count)`."""
    if code.address not in _definitions:
        _definitions.setdefault(code.address, (_MethodDefinition(b"run", code.address, _METH_FASTCALL), code))
    return _new_function(ctypes.addressof(_definitions[code.address][0]), owner, None)
