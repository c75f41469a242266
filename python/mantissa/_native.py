"""Loads the extension module."""

import contextlib
import ctypes
import importlib.metadata
import os

# The module's references to MPI are weak, and are bound when it loads. If MPI is missing, only commands complain,
# since a launcher may also start a PyTorch job that needs none.
if {"OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK"} & os.environ.keys():
    with contextlib.suppress(OSError):
        ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)

import mantissa._core as core

__all__ = ["Error", "__version__", "core"]
__version__ = importlib.metadata.version("mantissa")


class Error(ValueError):
    """What Mantissa raises for a bad value or a failure. Its message names the cause."""

    __module__ = "mantissa"


core.raise_errors_as(Error)
os.register_at_fork(before=core.release_threads)
