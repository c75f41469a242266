"""Measures what each precision does to a model's loss and gradient, at its present weights."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mantissa._native import Error, core
from mantissa._recipe import Recipe, resolve
from mantissa._result import Result
from mantissa.torch._conversion import Conversion
from mantissa.torch._convert import detach_layers, warn_of_unreached
from mantissa.torch._layers import find_layers, matrix_of
from mantissa.torch._tensors import lent, place_of

GEMMS = range(3)
FIRST_LOSS_SCALE = 2.0**16


@contextmanager
def _left_as_it_is(model: nn.Module) -> Iterator[None]:
    """Sets any conversion aside, and restores it and the buffers, such as a batch norm's statistics."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    layers = detach_layers(model)
    try:
        with torch.enable_grad():
            yield
    finally:
        for layer in layers:
            layer.attach()
        for buffer, values in buffers:
            buffer.detach().copy_(values)


class _Prober:
    def __init__(self, model: nn.Module, layers: Mapping[str, nn.Module], precisions: list[Any]) -> None:
        self.model, self.layers, self.precisions = model, layers, precisions
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if not self.parameters:
            raise Error("the model has no parameter that requires a gradient, so there is nothing to probe")
        self.layer_of = {module.weight: index for index, module in enumerate(layers.values())}
        self.probes = [core.Probe(precision.name, list(layers)) for precision in precisions]

    def take(self, loss: Callable[[], Tensor], share: float) -> None:
        with self._measuring_layers(share):
            exact_loss, exact = self._run(loss, 1)
        if not math.isfinite(exact_loss):
            raise Error(f"the loss is {exact_loss} even without rounding")
        for probe, precision in zip(self.probes, self.precisions, strict=True):
            probe.exact_loss += share * exact_loss
            probe.loss += share * self._compare(loss, exact, probe, precision, None)
            for gemm in GEMMS:
                self._compare(loss, exact, probe, precision.with_only(gemm), gemm)

    def _conversion(self, precision: Any) -> Conversion:
        return Conversion(self.layers, lambda: precision, seed=1)

    def _run(self, loss: Callable[[], Tensor], scale: float) -> tuple[float, list[Tensor]]:
        # Every pass drops out the same elements.
        with torch.random.fork_rng({parameter.device for parameter in self.parameters if parameter.is_cuda}):
            value = loss()
            if not isinstance(value, Tensor) or value.numel() != 1:
                raise TypeError(f"loss must return a tensor of one number, not {value!r:.100}")
            found = torch.autograd.grad(value * scale, self.parameters, allow_unused=True)
        if all(gradient is None for gradient in found):
            raise Error("the loss depends on none of this model's parameters")
        gradients = (torch.zeros_like(p) if g is None else g for p, g in zip(self.parameters, found, strict=True))
        return value.item(), [gradient.to_dense().float() for gradient in gradients]

    def _compare(
        self, loss: Callable[[], Tensor], exact: list[Tensor], probe: Any, precision: Any, gemm: int | None
    ) -> float:
        scale = FIRST_LOSS_SCALE if precision.loss_scaling else 1
        try:
            for layer in self._conversion(precision).layers:
                layer.attach()
            value, gradients = self._run(loss, scale)
            while scale > 1 and not all(gradient.isfinite().all() for gradient in gradients):
                value, gradients = self._run(loss, scale := scale / 16)
        finally:
            detach_layers(self.model)
        for parameter, rounded, true in zip(self.parameters, gradients, exact, strict=True):
            if true.numel() > 0:
                with place_of(true.device) as place:
                    probe.add_gradient(place, lent(rounded), lent(true), scale, self.layer_of.get(parameter), gemm)
        return value

    @contextmanager
    def _measuring_layers(self, share: float) -> Iterator[None]:
        """Measures each layer in the exact pass, at the point where its output's gradient arrives."""
        conversions = [self._conversion(precision) for precision in self.precisions]
        terms = 0  # the last layer's rows: a language model's tokens, or a classifier's samples

        def measure(index: int, module: nn.Module, x: Tensor, gradient: Tensor) -> None:
            samples = len(x) if x.dim() > 1 else 1
            for probe, conversion in zip(self.probes, conversions, strict=True):
                with place_of(x.device) as place:
                    operands = [lent(one.float()) for one in (matrix_of(module), x, gradient)]
                    layers, call = conversion.layers_on(x.device, place), conversion.layers[index].call(True, True)
                    probe.measure_layer(layers, call, place, *operands, samples, share * terms)

        def watch(index: int, module: nn.Module, args: Any, kwargs: Any, result: Tensor) -> None:
            nonlocal terms
            if result.requires_grad and result.numel() > 0:
                terms = result.numel() // result.shape[-1]
                result.register_hook(partial(measure, index, module, [*args, *kwargs.values()][0].detach()))

        with ExitStack() as hooks:
            for index, module in enumerate(self.layers.values()):
                hooks.enter_context(module.register_forward_hook(partial(watch, index), with_kwargs=True))
            yield


def probe(
    model: nn.Module,
    precisions: str | Recipe | Iterable[str | Recipe],
    batches: Iterable[Any],
    loss: Callable[[Any], Tensor],
    exclude: str | Iterable[str] = (),
) -> Result:
    """Gives what `mantissa probe` does, and leaves the model as it was. `loss(batch)` runs it, and returns the mean.

    Each of the `results` lists under `keep` the layers to give `convert` as `exclude`.
    """
    layers, unreached = find_layers(model, exclude)
    warn_of_unreached(layers, unreached)
    if not callable(loss) or not isinstance(batches, Iterable) or isinstance(batches, Mapping):
        raise TypeError("probe takes the model, the precisions, a list of batches, and a function from batch to loss")
    named = [precisions] if isinstance(precisions, str | Recipe) else precisions
    resolved, batches = [resolve(precision).at_end() for precision in named], list(batches)
    if not resolved or not batches:
        raise Error("a probe needs at least one precision and one batch")
    with _left_as_it_is(model):
        prober = _Prober(model, layers, resolved)
        for batch in batches:
            prober.take(partial(loss, batch), 1 / len(batches))
    return Result(json.loads(core.json_of(prober.probes)))
