"""The small model's validation loss in each preset, as a gap to FP32 with the same seed."""

import argparse
from pathlib import Path
from statistics import mean

from runs import train

PRESETS = ["tf32", "bf16", "fp16", "fp8-delayed", "mxfp8", "mxfp6", "mxfp4-mxfp6"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--precisions", nargs="+", default=PRESETS)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()

    print("| Preset | Validation loss, by seed | Gap to FP32, by seed | Mean gap |\n|---|---|---|---|")
    baseline: list[float] = []
    for precision in ["fp32", *args.precisions]:
        losses = [
            train(2, data=args.data, precision=precision, seed=seed, eval_tokens=0).summary["val_loss"]
            for seed in range(1, args.seeds + 1)
        ]
        baseline = baseline or losses
        gaps = [100 * (loss / base - 1) for loss, base in zip(losses, baseline, strict=True)]
        print(
            f"| `{precision}` | {', '.join(f'{loss:.4f}' for loss in losses)} "
            f"| {', '.join(f'{gap:+.2f}%' for gap in gaps)} | {mean(gaps):+.2f}% |",
            flush=True,
        )


if __name__ == "__main__":
    main()
