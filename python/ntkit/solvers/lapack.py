"""Calls the LAPACK and BLAS routines that SciPy exports for Cython and does not wrap for Python."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray


def call(name: str, *arguments: str | int | float | NDArray[np.float64]) -> None:
    """Call a routine by its Fortran name. An array stands for the address of its first entry, and
    nothing but arrays is read back."""
    routine, integer = _routine(name)
    kinds = {str: lambda letter: ctypes.c_char(letter.encode()), int: integer}
    addresses = [
        ctypes.c_void_p(given.ctypes.data)
        if isinstance(given, np.ndarray)
        else ctypes.pointer(kinds.get(type(given), ctypes.c_double)(given))  # type: ignore[operator]
        for given in arguments
    ]
    routine(*addresses)


@cache
def _routine(name: str) -> tuple[Callable[..., None], type]:
    """Return a routine, and the type of its integers."""
    from scipy.linalg import cython_blas, cython_lapack

    capsule = (cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__)[name]
    api, function, text = ctypes.pythonapi, ctypes.PYFUNCTYPE, ctypes.c_char_p
    signature = function(text, ctypes.py_object)(("PyCapsule_GetName", api))(capsule)
    address = function(ctypes.c_void_p, ctypes.py_object, text)(("PyCapsule_GetPointer", api))
    integer = ctypes.c_int if b" int *" in signature else ctypes.c_int64
    return ctypes.CFUNCTYPE(None)(address(capsule, signature)), integer
