"""What a model's converted layers share, and what they do when an optimiser steps."""

import functools
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from mantissa._native import core
from mantissa.torch._layers import matrix_of
from mantissa.torch._linear import Layer
from mantissa.torch._tensors import lent, place_of, received

_trained: "weakref.WeakSet[Conversion]" = weakref.WeakSet()  # those with a backward pass since their last step


class Conversion:
    """A copy or a pickle of it keeps the step, and starts the delayed scales afresh."""

    def __init__(
        self, modules: Mapping[str, nn.Module], precision: Callable[[], Any], seed: int, first_step: int = 1
    ) -> None:
        self.precision, self.name, self.seed, self.step = precision, precision().name, seed, first_step
        self.layers = [Layer(self, index, *item) for index, item in enumerate(modules.items())]
        self._shapes = [(name or "linear", *matrix_of(module).shape) for name, module in modules.items()]
        self._native: dict[torch.device, Any] = {}
        self._has_stepped = False
        self._settling: list[Layer] = []
        self._steps = 0
        self.layers_on(torch.device("cpu"), core.Place())  # refuses a recipe that does not fit these layers

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_native": {}}

    def layers_on(self, device: torch.device, place: Any) -> Any:
        if device not in self._native:
            shapes = [core.LayerShape(*shape) for shape in self._shapes]
            self._native[device] = core.Layers(self.precision(), shapes, place, self.seed)
        return self._native[device]

    def settle_late(self, model: nn.Module, steps: int) -> None:
        """Turns on the pull and OsciReset, but not for a weight that an embedding or the like reads unrounded."""
        converted = {layer.module for layer in self.layers}
        tied = {weight for module in model.modules() if module not in converted for weight in module.parameters(False)}
        self._settling = [layer for layer in self.layers if layer.module.weight not in tied]
        self._steps = steps

    def await_optimizer(self) -> None:
        _watch_optimizers()
        _trained.add(self)

    def before_step(self, rates: Mapping[torch.Tensor, Any]) -> None:
        for layer in self._settling:
            if layer.trained_in is None or layer.module.weight not in rates:
                continue
            weight = matrix_of(layer.module).detach()
            call = core.Call(layer.index, layer.trained_in, layer.draw, 0, False, False, False)
            with place_of(weight.device) as place:
                lr = float(rates[layer.module.weight])
                settled = self.layers_on(weight.device, place).settled(call, place, lent(weight), lr, self._steps)
                if settled is not None:
                    weight.copy_(received(settled))
            layer.trained_in = None

    def after_step(self) -> None:
        self.step += 1
        for device, layers in self._native.items():
            with place_of(device) as place:
                layers.commit_scales(place)
        if not self._has_stepped:
            self._has_stepped = True
            self._warn_of_bypassed_layers()

    def _warn_of_bypassed_layers(self) -> None:
        called = {layer.module.weight for layer in self.layers if layer.was_called}
        bypassed = [
            layer.name
            for layer in self.layers
            if not layer.was_called and layer.module.weight.grad is not None and layer.module.weight not in called
        ]
        if bypassed:
            warnings.warn(f"the model uses the weights of {bypassed} directly, so they are not rounded", stacklevel=2)


# Another optimiser may hold the rest of a model's weights, and step after the first has ended the step.
_settling: "weakref.WeakSet[Conversion]" = weakref.WeakSet()


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    _settling.update(conversion for conversion in _trained if conversion._settling)
    if _settling:
        rates = {weight: group.get("lr") or 0 for group in optimizer.param_groups for weight in group["params"]}
        for conversion in _settling:
            conversion.before_step(rates)


def _after_step(*_: Any) -> None:
    while _trained:
        _trained.pop().after_step()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
