import subprocess

import ml_dtypes
import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

import mantissa

ELEMENTS = {
    "bf16": ml_dtypes.bfloat16,
    "fp16": np.float16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
MX_ELEMENTS = {
    "mxfp8": torch.float8_e4m3fn,
    "mxfp8-e5m2": torch.float8_e5m2,
    "mxfp6": "fp6_e2m3",
    "mxfp6-e3m2": "fp6_e3m2",
    "mxfp4": torch.float4_e2m1fn_x2,
}


def heavy_tailed(dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    return (torch.randn(256, 512, generator=generator) * (3 * torch.randn(256, 1, generator=generator)).exp()).to(dtype)


@pytest.mark.parametrize("name", ELEMENTS)
def test_elements_equal_ml_dtypes_on_every_tie(name):
    # Each upper half of an FP32, alone and with the bits that make or miss a tie in the 16-bit formats.
    bits = (np.arange(2**16, dtype=np.uint32)[:, None] << 16) | np.uint32([0, 1, 0x1000, 0x3000, 0x8000, 0xFFFF])
    x = bits.view(np.float32)
    x = x[np.abs(x) <= float(ml_dtypes.finfo(ELEMENTS[name]).max)]
    np.testing.assert_array_equal(mantissa.cast(x, name), x.astype(ELEMENTS[name]).astype(np.float32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rule", "mode"), [("floor", "FLOOR"), ("ceil", "RCEIL")])
@pytest.mark.parametrize("name", MX_ELEMENTS)
def test_mx_formats_equal_torchao(name, rule, mode, dtype):
    x = heavy_tailed(dtype)
    expected = MXTensor.to_mx(x, MX_ELEMENTS[name], 32, ScaleCalculationMode[mode]).dequantize(torch.float32)
    assert torch.equal(mantissa.cast(x, name, scale_rule=rule), expected)


def test_nvfp4_equals_torchao_but_for_the_order_of_its_scales():
    x = torch.randn(256, 512, generator=torch.Generator().manual_seed(1))
    expected = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max()))
    torch.testing.assert_close(mantissa.cast(x, "nvfp4"), expected.dequantize(torch.float32), rtol=3e-7, atol=0)


@pytest.mark.parametrize(
    ("name", "flags"), [("mxfp4", {"rounding": "stochastic", "seed": 5}), ("int4", {"group_size": 8}), ("nvfp4", {})]
)
def test_rounds_as_the_command(build, name, flags):
    x = np.random.default_rng(1).normal(size=50).astype(np.float32)
    options = [f"--{key.replace('_', '-')}={value}" for key, value in flags.items()]
    printed = subprocess.check_output([build / "mantissa", "cast", "--format", name, *options, *map(str, x.tolist())])
    assert mantissa.cast(x, name, **flags).tolist() == [float(line) for line in printed.split()]


def test_any_real_array_gives_its_plain_copys_result():
    x = np.arange(-96, 96, dtype=np.float32).reshape(3, 64)
    expected = mantissa.cast(x, "mxfp4")
    frozen = x.copy()
    frozen.flags.writeable = False
    unaligned = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    kinds = [np.float64, np.float16, np.int16, ">f4", ml_dtypes.bfloat16]
    for other in [*map(x.astype, kinds), np.asfortranarray(x), x[::-1].copy()[::-1], frozen, unaligned, x.tolist()]:
        rounded = mantissa.cast(other, "mxfp4")
        assert rounded.dtype == np.float32 and rounded.flags.writeable
        np.testing.assert_array_equal(rounded, expected)
    tensor = torch.from_numpy(x)
    for other in [tensor.double(), tensor.long(), tensor.t().contiguous().t(), tensor.clone().requires_grad_()]:
        assert torch.equal(mantissa.cast(other, "mxfp4"), torch.from_numpy(expected))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,) * 12])
def test_keeps_odd_shapes(shape):
    assert mantissa.cast(np.ones(shape), "mxfp8").shape == shape
    assert mantissa.cast(torch.ones(shape), "mxfp8").shape == shape


def test_never_returns_its_input():
    x = np.ones(4, np.float32)
    assert not np.shares_memory(mantissa.cast(x, "fp32"), x)


@pytest.mark.parametrize(
    ("x", "flags", "named"),
    [
        (np.ones(2, np.complex64), {}, "complex64"),
        (np.array(["a"]), {}, "<U1"),
        (None, {}, "object"),
        (torch.ones(2, dtype=torch.complex64), {}, "complex64"),
        (torch.ones(2, device="meta"), {}, "meta"),
        (torch.ones(2).to_sparse(), {}, "sparse"),
        (np.ones(2), {"format": "mxfp5"}, "mxfp5"),
        (np.ones(2), {"format": 8}, "format"),
        (np.ones(2), {"rounding": "up"}, "up"),
        (np.ones(2), {"group_size": 1.5}, "group_size"),
        (np.ones(2), {"seed": 2**70}, "seed"),
        (np.ones(2), {"block": 2}, "block"),
    ],
)
def test_bad_input_is_named(x, flags, named):
    with pytest.raises((TypeError, mantissa.Error), match=named):
        mantissa.cast(x, **{"format": "mxfp8", **flags})
