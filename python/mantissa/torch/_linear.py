"""A converted layer's forward and backward."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from mantissa._native import Error, core
from mantissa.torch._layers import matrix_of
from mantissa.torch._tensors import DTYPES, lent, place_of, received, require_operand

if TYPE_CHECKING:
    from mantissa.torch._conversion import Conversion


class Layer:
    """Takes over the forward of one module, which keeps its class and its parameters."""

    def __init__(self, conversion: "Conversion", index: int, name: str, module: nn.Module) -> None:
        self.conversion, self.index, self.name, self.module = conversion, index, name, module
        # Noise is drawn by the count of backward passes, so that a checkpoint's second forward repeats the first.
        self.draw = conversion.step - 1
        self.trained_in: int | None = None  # the step of a backward that no optimiser has yet acted on
        self.was_called = False

    def attach(self) -> None:
        vars(self.module).update(forward=self.forward, extra_repr=self.extra_repr)

    def extra_repr(self) -> str:
        return f"{type(self.module).extra_repr(self.module)}, precision={self.conversion.name}".removeprefix(", ")

    def call(self, trains_input: bool = False, trains_weight: bool = False, trains_bias: bool = False) -> Any:
        rank = distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0
        return core.Call(self.index, self.conversion.step, self.draw, rank, trains_weight, trains_bias, trains_input)

    def forward(self, input: Tensor) -> Tensor:
        return _forward(self, input)


@torch.compiler.disable
def _forward(layer: Layer, x: Tensor) -> Tensor:
    weight, bias, name = matrix_of(layer.module), layer.module.bias, f"the layer {layer.name!r}"
    require_operand(f"the weight of {name}", weight, weight.device)
    require_operand(f"the input of {name}", x, weight.device)
    if bias is not None:
        require_operand(f"the bias of {name}", bias, weight.device)
    if x.shape[-1:] != weight.shape[1:]:
        raise Error(f"{name} has {weight.shape[-1]} inputs, so it cannot take a tensor of shape {tuple(x.shape)}")
    layer.was_called = True
    dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
    if x.numel() == 0:
        return functional.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    trains = [torch.is_grad_enabled() and one is not None and one.requires_grad for one in (x, weight, bias)]
    return Product.apply(x, weight, bias, layer, layer.call(*trains), dtype)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: Layer, call: Any, dtype: Any
    ) -> Tensor:
        ctx.layer, ctx.call = layer, call
        with place_of(x.device) as place:
            ctx.layers = layer.conversion.layers_on(x.device, place)
            result, ctx.saved, arrays = ctx.layers.forward(
                call, place, lent(x), lent(weight), lent(bias), DTYPES[dtype]
            )
            parts = [received(array) for array in arrays]
            # An input that needed no rounding is saved as a view of `x`, so that autograd notices an in-place change.
            if parts[0] is not None and parts[0].data_ptr() == x.data_ptr():
                parts[0] = x.reshape(parts[0].shape)
            # The draw is saved as a tensor so that checkpointing recomputes it with the input whose rotation it seeded.
            ctx.save_for_backward(weight, torch.tensor(call.draw, device="cpu"), *parts)
            y: Tensor = received(result)
        # Some formats have no NaN, so put back any that rounding hid. On a GPU, reading the flag would stall the host.
        if x.is_cpu and parts[-1].item() and y.isfinite().all():
            spoilt = ~x.isfinite().all(-1, keepdim=True) | ~weight.isfinite().all(-1)
            y.masked_fill_(spoilt, math.nan)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise Error("a converted layer has no second derivative, so it cannot take create_graph=True")
        weight, draw, *parts = ctx.saved_tensors
        ctx.call.draw = int(draw)
        with place_of(weight.device) as place:
            arrays = ctx.layers.backward(ctx.call, place, ctx.saved, [*map(lent, parts)], lent(weight), lent(gradient))
            *gradients, non_finite = map(received, arrays)
        # Rounding may clip an infinity away, but a GradScaler must still see it.
        last = next(one for one in reversed(gradients) if one is not None)
        last.view(-1)[:1].masked_fill_(non_finite.bool(), math.nan)
        ctx.layer.draw += 1
        ctx.layer.trained_in = ctx.layer.conversion.step
        ctx.layer.conversion.note_backward()
        return *gradients, None, None, None
