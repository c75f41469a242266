"""Mantissa's linear layers and probe, for any PyTorch model."""

from mantissa.torch._convert import convert
from mantissa.torch._probe import probe

__all__ = ["convert", "probe"]
