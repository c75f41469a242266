"""What a model's converted layers share, and what they do when an optimiser steps."""

import functools
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from mantissa._native import core
from mantissa.torch._layers import matrix_of
from mantissa.torch._linear import Layer
from mantissa.torch._tensors import lent, place_of, received

_trained: "weakref.WeakSet[Conversion]" = weakref.WeakSet()  # those with a backward pass since their last step
_unsettled: "weakref.WeakSet[Conversion]" = weakref.WeakSet()  # those that have trained, and have a pull or OsciReset


class Conversion:
    """One model's converted layers. A copy or a pickle keeps the step, and starts the delayed scales afresh."""

    def __init__(
        self, modules: Mapping[str, nn.Module], precision: Callable[[], Any], seed: int, first_step: int = 1
    ) -> None:
        self.precision, self.name, self.seed, self.step = precision, precision().name, seed, first_step
        self.layers = [Layer(self, index, *item) for index, item in enumerate(modules.items())]
        self._shapes = [(name or "linear", *matrix_of(module).shape) for name, module in modules.items()]
        self._native: dict[torch.device, Any] = {}
        self._has_stepped = self._has_optimizer = False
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

    def enable_settling(self, model: nn.Module, steps: int) -> None:
        """Turns on the pull and OsciReset, but not for a weight that an embedding or the like reads unrounded."""
        converted = {layer.module for layer in self.layers}
        tied = {weight for module in model.modules() if module not in converted for weight in module.parameters(False)}
        self._settling = [layer for layer in self.layers if layer.module.weight not in tied]
        self._steps = steps
        _watch_optimizers()  # before the first backward, which a closure runs inside the optimiser's step

    def note_backward(self) -> None:
        _watch_optimizers()
        _trained.add(self)
        if self._settling:
            _unsettled.add(self)

    def is_stepped_by(self, weights: Mapping[Tensor, Any]) -> bool:
        """Whether an optimiser of these weights ends this model's step. Any does if these layers were never trained."""
        own = [parameter for layer in self.layers for parameter in layer.module.parameters()]
        if holds := any(parameter in weights for parameter in own):
            self._has_optimizer = True
        return holds or not (self._has_optimizer or any(parameter.requires_grad for parameter in own))

    def before_step(self, rates: Mapping[Tensor, Any]) -> None:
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


def _rates_of(optimizer: Optimizer) -> dict[Tensor, Any]:
    """Each weight's learning rate. It is empty if a GradScaler has told a fused optimiser to skip this step."""
    if getattr(optimizer, "found_inf", False):
        return {}
    return {weight: group.get("lr") or 0 for group in optimizer.param_groups for weight in group["params"]}


def _settle(optimizer: Optimizer) -> None:
    if _unsettled:
        rates = _rates_of(optimizer)
        for conversion in _unsettled:
            conversion.before_step(rates)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        return _settle(optimizer)

    def closure_then_settle() -> Any:
        loss = closure()
        _settle(optimizer)
        return loss

    if len(args) > 1:
        return (args[0], closure_then_settle, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure_then_settle}


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if _trained and (rates := _rates_of(optimizer)):
        for conversion in [conversion for conversion in _trained if conversion.is_stepped_by(rates)]:
            _trained.remove(conversion)
            conversion.after_step()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
