"""Converts a model in place."""

import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from mantissa._cast import checked_integer
from mantissa._recipe import Recipe, resolve
from mantissa.torch._conversion import Conversion
from mantissa.torch._layers import find_layers
from mantissa.torch._linear import Layer

Model = TypeVar("Model", bound=nn.Module)


def detach_layers(model: nn.Module) -> list[Layer]:
    """Gives every converted module its own forward back."""
    layers = [getattr(vars(module).get("forward"), "__self__", None) for module in model.modules()]
    converted = [layer for layer in layers if isinstance(layer, Layer)]
    for layer in converted:
        del layer.module.forward, layer.module.extra_repr
    return converted


def warn_of_unreached(layers: Mapping[str, nn.Module], unreached: list[str]) -> None:
    if unreached:
        warnings.warn(f"these layers cannot be reached, and stay unrounded: {'; '.join(unreached)}", stacklevel=3)
    elif not layers:
        warnings.warn("the model has no linear layer to convert", stacklevel=3)


def _avoid_fused_encoders(model: nn.Module) -> None:
    """In inference, PyTorch's encoder would bypass its linear layers. Only that path reads these two attributes."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def _unapplied(precision: Any, steps: int | None) -> Iterable[str]:
    if precision.settles and steps is None:
        yield "pulls weights toward their grid late in a run, which needs its length; give convert steps="
    if precision.rounds_attention:
        yield "also rounds inside attention, which stays as the model computes it"
    if not precision.masters:
        yield "keeps no FP32 master weights, but convert leaves their dtype alone; use model.bfloat16()"


def convert(
    model: Model,
    precision: str | Recipe,
    exclude: str | Iterable[str] = (),
    *,
    steps: int | None = None,
    first_step: int = 1,
    seed: int | None = None,
) -> Model:
    """Makes the model's linear layers compute their three GEMMs in a preset or a recipe, in place, and returns it.

    `exclude` holds shell patterns for layers, or modules above them, that stay as they are. `steps` is the number of
    optimiser steps in the run, which the pull and OsciReset need, and `first_step` the next one's, from 1. `seed`
    is that of stochastic rounding, and by default PyTorch's. Converting again replaces the earlier conversion.
    """
    layers, unreached = find_layers(model, exclude)
    seed = torch.initial_seed() if seed is None else checked_integer("seed", seed, 0, 2**64 - 1)
    conversion = Conversion(layers, partial(resolve, precision), seed, checked_integer("first_step", first_step, 1))
    resolved = conversion.precision()
    if steps is not None:
        steps = checked_integer("steps", steps, 1)
        if resolved.settles:
            conversion.enable_settling(model, steps)
    warn_of_unreached(layers, unreached)
    for reason in _unapplied(resolved, steps):
        warnings.warn(f"{conversion.name} {reason}", stacklevel=2)
    detach_layers(model)
    _avoid_fused_encoders(model)
    for layer in conversion.layers:
        layer.attach()
    return model
