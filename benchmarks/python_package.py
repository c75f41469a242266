"""The installed package's casts and converted layers beside torchao's and PyTorch's, taking turns in one process."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch import Tensor
from torch.nn import functional
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

import mantissa
from pytorch_step import Gpt, adamw, emulate
from speed import SIZES

Work = Callable[[], object]
MX_ELEMENTS = {"mxfp8": torch.float8_e4m3fn, "mxfp6": "fp6_e2m3", "mxfp4": torch.float4_e2m1fn_x2}


def in_turns(works: dict[str, Work], rounds: int) -> dict[str, list[float]]:
    """Each one's milliseconds in every round but two that warm up."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds + 2):
        for name, work in works.items():
            start = time.perf_counter()
            work()
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: values[2:] for name, values in times.items()}


def ratio(over: list[float], under: list[float]) -> str:
    ratios = [a / b for a, b in zip(over, under, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def torchao_cast(x: Tensor, name: str) -> Tensor:
    if name == "nvfp4":
        scale = per_tensor_amax_to_scale(x.abs().max())
        return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale).dequantize(torch.float32)
    return MXTensor.to_mx(x, MX_ELEMENTS[name], 32).dequantize(torch.float32)


def compare_casts(rounds: int) -> None:
    print("| Format | Side | Ours, ms | torchao, ms | Speed-up |\n|---|---|---|---|---|")
    for side in (1024, 4096):
        x = torch.randn(side, side)
        for name in [*MX_ELEMENTS, "nvfp4"]:
            works: dict[str, Work] = {"ours": partial(mantissa.cast, x, name), "peer": partial(torchao_cast, x, name)}
            ours, peer = in_turns(works, rounds).values()
            print(f"| `{name}` | {side} | {median(ours):.2f} | {median(peer):.1f} | {ratio(peer, ours)} |", flush=True)


def stepper(change: Callable[[Gpt], object]) -> Work:
    size = SIZES["medium"]
    model = Gpt(size["layers"], size["heads"], size["width"], size["context"])
    change(model)
    optimizer, ids = adamw(model), torch.randint(256, (size["batch"], size["context"] + 1))

    def step() -> None:
        optimizer.zero_grad()
        functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
        optimizer.step()

    return step


def compare_steps(precisions: list[str], rounds: int) -> None:
    works = {
        "PyTorch's FP32": stepper(lambda _: None),
        "torchao's MXFP8": stepper(partial(emulate, format_name="mxfp8")),
    }
    works |= {f"`{name}`": stepper(partial(mantissa.torch.convert, precision=name)) for name in precisions}
    times = in_turns(works, rounds)
    exact, emulated, *_ = times.values()
    print("| Linear layers | Step, ms | Time over PyTorch's FP32 | Speed over torchao's MXFP8 |\n|---|---|---|---|")
    for name, own in times.items():
        print(f"| {name} | {median(own):.0f} | {ratio(own, exact)} | {ratio(emulated, own)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["casts", "steps"], default=["casts", "steps"])
    parser.add_argument("--precisions", nargs="+", default=["mxfp8", "fp8-delayed", "mxfp4-mxfp6", "nvfp4"])
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if "casts" in args.parts:
        compare_casts(args.rounds)
    if "steps" in args.parts:
        compare_steps(args.precisions, args.rounds)


if __name__ == "__main__":
    main()
