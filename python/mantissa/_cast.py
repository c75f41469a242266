"""Rounds an array to a format."""

import operator
import sys
import warnings
from typing import Any, TypeVar

import numpy as np

from mantissa._native import Error, core

Array = TypeVar("Array")


def checked_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}")
    return value


def checked_integer(name: str, value: Any, least: int = -(2**63), most: int = 2**63 - 1) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= (number := operator.index(value)) <= most:
        raise Error(f"{name} must be from {least} to {most}, not {number}")
    return number


def as_float32(name: str, values: object) -> Any:
    """A contiguous NumPy array, which is `values` itself if that is one already."""
    array = np.asarray(values)
    if not np.can_cast(array.dtype, np.float32, "same_kind"):
        raise TypeError(f"{name} has the dtype {array.dtype}, but must hold real numbers")
    return np.require(array, np.float32, ["C_CONTIGUOUS", "ALIGNED"])


def cast(
    x: Array,
    format: str,
    *,
    scale_rule: str | None = None,
    group_size: int | None = None,
    rounding: str = "nearest",
    seed: int | None = None,
) -> Array:
    """Rounds a NumPy array or a PyTorch tensor to `format`, in blocks along its last axis, as `mantissa cast` does.

    Returns a new array of the same kind and shape, in float32.
    Stochastic rounding follows from `seed`, which is 1 by default, so give each call its own.
    """
    caster = core.Caster(
        checked_text("format", format),
        "" if scale_rule is None else checked_text("scale_rule", scale_rule),
        checked_text("rounding", rounding),
        None if group_size is None else checked_integer("group_size", group_size),
        None if seed is None else checked_integer("seed", seed),
    )
    for note in caster.notes:
        warnings.warn(note, stacklevel=2)
    rounded: Array
    if sys.modules.get("torch") and isinstance(x, sys.modules["torch"].Tensor):
        from mantissa.torch._tensors import cast_tensor

        rounded = cast_tensor(caster, x)
    else:
        array = as_float32("x", x)
        rounded = np.asarray(caster(array, core.Place())) if array.size else array.copy()
    return rounded
