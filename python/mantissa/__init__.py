"""Trains in low-precision number formats. `mantissa.torch` does so for a model of PyTorch's."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from mantissa._cast import cast
from mantissa._commands import Step, compare, evaluate, generate, probe, quantize, train
from mantissa._native import Error, __version__
from mantissa._recipe import Recipe, presets
from mantissa._result import Result
from mantissa._runs import compare_runs

if TYPE_CHECKING:
    from mantissa import torch as torch

__all__ = [
    "Error",
    "Recipe",
    "Result",
    "Step",
    "__version__",
    "cast",
    "compare",
    "compare_runs",
    "evaluate",
    "generate",
    "presets",
    "probe",
    "quantize",
    "train",
]


def __getattr__(name: str) -> ModuleType:
    # PyTorch is optional, and takes seconds to import.
    if name == "torch":
        return importlib.import_module("mantissa.torch")
    raise AttributeError(f"module 'mantissa' has no attribute {name!r}")
