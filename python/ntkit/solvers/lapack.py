"""Calls the LAPACK and BLAS routines that SciPy exports for Cython and does not wrap for Python."""

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ntkit.errors import NTKRuntimeError

Argument: TypeAlias = str | int | float | NDArray[np.float64]


def call(name: str, *arguments: Argument) -> None:
    """Call a routine by its Fortran name. An array stands for the address of its first entry, and
    nothing but arrays is read back. Where a routine wants integers' workspace, any array does."""
    routine, kinds = _routine(name)
    routine(*(_address(given, kind) for given, kind in zip(arguments, kinds, strict=True)))


def iterate(name: str, *arguments: Argument) -> None:
    """Call a routine whose last argument, which is left out, says whether it has converged."""
    status = np.zeros(1)
    call(name, *arguments, status)
    if status.view(np.int64).any():
        raise NTKRuntimeError(f"ntk: LAPACK's {name} did not converge.")


def _address(given: Argument, kind: str) -> object:
    """`kind` is the parameter's type in C."""
    if isinstance(given, np.ndarray):
        if given.dtype != np.float64 or not given.flags.forc:
            raise TypeError("LAPACK needs contiguous float64 arrays.")
        return ctypes.c_void_p(given.ctypes.data)
    if isinstance(given, str):
        return ctypes.pointer(ctypes.c_char(given.encode()))
    if isinstance(given, float):
        return ctypes.pointer(ctypes.c_double(given))
    # With its low bytes first, a wide integer reads the same as a narrow one, so the build's choice
    # does not matter, whatever it calls the type.
    narrow = sys.byteorder == "big" and "64" not in kind and "long" not in kind
    return ctypes.pointer(ctypes.c_int32(given) if narrow else ctypes.c_int64(given))


@cache
def _routine(name: str) -> tuple[Callable[..., None], list[str]]:
    """Return a routine, and the types of its parameters."""
    from scipy.linalg import cython_blas, cython_lapack

    capsule = (cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__)[name]
    api, function, text = ctypes.pythonapi, ctypes.PYFUNCTYPE, ctypes.c_char_p
    signature = function(text, ctypes.py_object)(("PyCapsule_GetName", api))(capsule)
    address = function(ctypes.c_void_p, ctypes.py_object, text)(("PyCapsule_GetPointer", api))
    return ctypes.CFUNCTYPE(None)(address(capsule, signature)), signature.decode().split(",")
