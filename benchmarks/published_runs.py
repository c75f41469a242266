"""Holds `mantissa plan` against published runs of Llama 3 on H100s, and plans the 405B on 16,384 of them."""

import json
import subprocess
from statistics import mean

from runs import MANTISSA

SIZES = {
    "8B": "--layers 32 --heads 32 --width 4096 --mlp-width 14336",
    "70B": "--layers 80 --heads 64 --width 8192 --mlp-width 28672",
    "405B": "--layers 126 --heads 128 --width 16384 --mlp-width 53248",
}
# Their FP8 is scaled by each tensor's current amax. Runs that recompute only some ops are marked "--selective", and
# take the mean of the steps with and without recomputation.
FSDP, FP8 = "--gpu h100-hbm2e --shard full", "--precision fp8-current"
SPLIT = f"{FSDP} --tensor-parallel 8 --sequence-parallel"
STAGED = f"{SPLIT} {FP8} --recompute --pipeline-parallel 8"
# The source, the model, the GPUs, the batch, the context, the flags, and the published tokens/s for each GPU.
RUNS = [
    ("NeMo 24.09", "8B", 8, 128, 8192, "--gpu h100 --shard optimizer --context-parallel 2 --micro-batch 1", 10153),
    (
        "NeMo 24.09",
        "8B",
        8,
        128,
        8192,
        f"--gpu h100 --shard optimizer --context-parallel 2 --micro-batch 1 {FP8}",
        13555,
    ),
    ("torchtitan", "8B", 8, 16, 8192, f"{FSDP} --selective", 6667),
    ("torchtitan", "8B", 8, 16, 8192, f"{FSDP} {FP8} --selective", 8532),
    ("torchtitan", "8B", 128, 256, 8192, f"{FSDP} --selective", 6514),
    ("torchtitan", "8B", 128, 256, 8192, f"{FSDP} {FP8} --selective", 8380),
    ("torchtitan", "8B", 64, 96, 8192, f"{SPLIT} --selective", 4378),
    ("torchtitan", "8B", 64, 96, 8192, f"{SPLIT} {FP8} --selective", 5078),
    ("torchtitan", "8B", 8, 8, 32768, f"{FSDP} {FP8} --recompute", 3890),
    ("torchtitan", "8B", 8, 4, 65536, f"{FSDP} {FP8} --recompute --context-parallel 2", 2540),
    ("torchtitan", "8B", 8, 2, 131072, f"{FSDP} {FP8} --recompute --context-parallel 4", 1071),
    ("torchtitan", "8B", 8, 1, 262144, f"{FSDP} {FP8} --recompute --context-parallel 8", 548),
    ("torchtitan", "70B", 256, 512, 8192, f"{SPLIT} --recompute", 597),
    ("torchtitan", "70B", 256, 512, 8192, f"{SPLIT} {FP8} --recompute", 810),
    ("torchtitan", "405B", 512, 256, 8192, f"{STAGED} --micro-batch 4", 100),
    ("torchtitan", "405B", 512, 256, 8192, f"{STAGED} --micro-batch 2 --virtual-stages 2", 128),
    ("torchtitan", "405B", 512, 64, 32768, f"{STAGED} --micro-batch 1", 76),
]


def plan(model: str, ranks: int, batch: int, context: int, flags: str) -> dict[str, dict[str, float]]:
    command = (
        f"plan --json --arch llama --kv-heads 8 --vocab 128256 {SIZES[model]} "
        f"--ranks {ranks} --batch {batch} --context {context} {flags}"
    )
    estimates: dict[str, dict[str, float]] = json.loads(subprocess.check_output([MANTISSA, *command.split()]))
    return estimates


for source, model, ranks, batch, context, flags, published in RUNS:
    variants = {flags.replace("--selective", choice) for choice in ("", "--recompute")}
    step_ms = mean(plan(model, ranks, batch, context, own)["roofline"]["expected_step_ms"] for own in variants)
    expected = 1000 * batch * context / step_ms / ranks
    print(f"{source}, {model} on {ranks}, {context}: {expected:,.0f} / {published:,} = {expected / published:.2f}")
for precision in ("bf16", "fp8-delayed"):
    best = plan("405B", 16384, 2048, 8192, f"--gpu h100 --precision {precision}")["cheapest"]
    print(f"405B in {precision}: {best['flags']}: {best['expected_tokens_per_s'] / 16384:.0f} tokens/s for each GPU")
