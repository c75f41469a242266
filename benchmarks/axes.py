"""Pipelines, context parallelism and experts: memory beside `plan`, and speed in alternating runs."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median

from runs import MANTISSA, options_for, run, train
from speed import SIZES, settled

Flags = dict[str, object]
DEEP: Flags = {"layers": 24, "heads": 8, "width": 512, "context": 16, "batch": 8, "micro_batch": 1}
WIDE_BATCH: Flags = {"layers": 8, "heads": 4, "width": 256, "context": 256, "batch": 16}
LONG: Flags = {"arch": "llama", "layers": 4, "heads": 4, "width": 128, "context": 8192, "batch": 1}
MEMORY: list[tuple[str, Flags, Flags]] = [
    ("mostly weights", DEEP, {"pipeline_parallel": 4}),
    ("mostly activations, whole batch against the default", WIDE_BATCH, {"pipeline_parallel": 4}),
    ("the same, one sequence at a time in both", WIDE_BATCH | {"micro_batch": 1}, {"pipeline_parallel": 4}),
    ("a long context", LONG, {"context_parallel": 4}),
    ("a long context", LONG, {"context_parallel": 4, "shard": "optimizer"}),
    ("a long context", LONG, {"tensor_parallel": 4, "sequence_parallel": True}),
    ("16 experts", {"arch": "llama", "experts": 16, "width": 256}, {"expert_parallel": 4}),
]


def compare_memory(data: Path) -> None:
    for name, model, layout in MEMORY:
        common = model | {"steps": 2, "eval_tokens": 64, "threads": 1, "save_every": 0}
        peaks, plans = [], []
        for ranks, flags in ((1, common), (4, common | layout)):
            peaks.append(train(ranks, data=data, **flags).summary["peak_bytes_per_rank"])
            planned = json.loads(run([MANTISSA, "plan", "--json", f"--ranks={ranks}", *options_for(flags)]).stdout)
            plans.append(f"{planned['peak_bytes_per_rank'] / peaks[-1]:.2f}")
        print(f"| {name} | {layout} | {peaks[0] / 1e6:.0f} | {peaks[1] / peaks[0]:.3f} | {', '.join(plans)} |")


def step_ms(ranks: int, flags: Flags) -> float:
    return settled([step["step_ms"] for step in train(ranks, eval_tokens=1, save_every=0, **flags).steps])


def report_ratio(name: str, rounds: int, over: Callable[[], float], under: Callable[[], float]) -> None:
    pairs = [(over(), under()) for _ in range(rounds)]
    ratios = [a / b for a, b in pairs]
    times = " / ".join(f"{median(side):.1f}" for side in zip(*pairs, strict=True))
    print(f"| {name} | {times} | {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |", flush=True)


def compare_pipelines(data: Path, rounds: int) -> None:
    shape: Flags = {**SIZES["medium"], "micro_batch": 1}
    flags = shape | {"data": data, "precision": "fp32", "threads": 1}
    peer = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    peer += [str(Path(__file__).with_name("pytorch_pipeline.py")), *(f"--{k}={v}" for k, v in shape.items())]

    def staged() -> float:
        return step_ms(2, flags | {"pipeline_parallel": 2})

    report_ratio("one core over two stages", rounds, lambda: step_ms(1, flags), staged)
    report_ratio(
        "PyTorch's two stages over ours", rounds, lambda: settled(json.loads(run(peer).stdout)["step_ms"]), staged
    )


def compare_experts(data: Path, size: str, precision: str, rounds: int) -> None:
    """Two active experts of a width have the FLOPs of one MLP of twice that."""
    flags: Flags = {**SIZES[size], "data": data, "precision": precision, "arch": "llama"}
    units = {"small": 176, "medium": 512}[size]
    report_ratio(
        f"8 experts over dense, {size}, {precision}",
        rounds,
        lambda: step_ms(1, flags | {"experts": 8, "mlp_width": units}),
        lambda: step_ms(1, flags | {"mlp_width": 2 * units}),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a plain text file")
    parser.add_argument("--parts", nargs="+", choices=["memory", "pipelines", "experts"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if "memory" in (args.parts or ["memory"]):
        compare_memory(args.data)
    if "pipelines" in (args.parts or ["pipelines"]):
        compare_pipelines(args.data, args.rounds)
    if "experts" in (args.parts or ["experts"]):
        for size in ("small", "medium"):
            for precision in ("fp32", "bf16", "mxfp8"):
                compare_experts(args.data, size, precision, args.rounds)


if __name__ == "__main__":
    main()
