"""Passes PyTorch's tensors to the library."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from mantissa._native import Error, core

DTYPES = {torch.float32: core.DType.FP32, torch.bfloat16: core.DType.BF16, torch.float16: core.DType.FP16}


def require_plain(name: str, tensor: object) -> None:
    """Refuses a tensor that has no dense memory of its own on the CPU or on a GPU of NVIDIA's."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if not (tensor.is_cpu or (tensor.is_cuda and torch.version.cuda)):
        raise Error(f"{name} is on the device {tensor.device}, but Mantissa computes only on cpu and NVIDIA's cuda")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(f"{name} is sparse, nested or quantised, with the layout {tensor.layout}; make it dense")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{name} is a {type(tensor).__name__}; give a plain tensor")


def require_operand(name: str, tensor: Tensor, device: torch.device) -> None:
    require_plain(name, tensor)
    if tensor.dtype not in DTYPES:
        raise TypeError(f"{name} has the dtype {tensor.dtype}, but must be float32, bfloat16 or float16")
    if tensor.device != device:
        raise Error(f"{name} is on {tensor.device}, but the weight is on {device}")


def lent(tensor: Tensor | None) -> Any:
    """A DLPack capsule, of the tensor's own memory if it is contiguous."""
    if tensor is None:
        return None
    if tensor.numel() > 0 and tensor.untyped_storage().size() == 0:
        raise Error("a tensor's storage has been freed, as sharding does between uses")
    return to_dlpack(tensor.detach().resolve_neg().contiguous())


def received(array: Any) -> Any:
    return None if array is None else torch.from_dlpack(array)


@contextmanager
def place_of(device: torch.device) -> Iterator[Any]:
    """PyTorch's threads, or its current stream."""
    if device.type == "cpu":
        yield core.Place(torch.get_num_threads())
    else:
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                raise Error("Mantissa's kernels cannot be captured in a CUDA graph of PyTorch's")
            yield core.Place.on_gpu(device.index, torch.cuda.current_stream().cuda_stream)


def cast_tensor(caster: Any, x: Tensor) -> Tensor:
    require_plain("x", x)
    if x.is_complex():
        raise TypeError(f"x has the dtype {x.dtype}, but must hold real numbers")
    if x.numel() == 0:
        return torch.empty_like(x, dtype=torch.float32)
    with place_of(x.device) as place:
        return received(caster(lent(x if x.dtype in DTYPES else x.float()), place))
