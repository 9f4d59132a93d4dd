"""numba, with a cache that notices a change in any source it compiled."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

_PACKAGE = Path(__file__).parents[1]
_SOURCES = sorted([*_PACKAGE.glob("core/*.py"), *_PACKAGE.glob("replay/*.py")])
_SOURCE_HASH = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:12]

# Nothing here allocates, and counting references to the arrays would cost more than the model.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}


def inlined(function: Function) -> Function:
    """Compile a function for other compiled functions to call."""
    return cast(Function, numba.njit(forceinline=True, **_OPTIONS)(function))


def compiled(function: Function) -> Function:
    """Compile a function for Python to call, and keep the result on disk."""
    # numba watches only the function's own file, but names its cache after the function.
    cast(FunctionType, function).__qualname__ += f"_{_SOURCE_HASH}"
    return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
